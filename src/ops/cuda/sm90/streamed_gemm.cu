// One thread streams weights through a ring in shared memory, another adds the matching columns of
// x, and two warpgroups multiply them, with the weights as `wgmma`'s 64-row side. The weights do
// not wait for the previous kernel, so memory stays busy while that one runs. If the wait is long,
// a third thread reads ahead into L2; afterwards it fetches the block scales of x.

#include "ops/cuda/sm90/streamed_gemm.h"

#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "ops/cuda/activation.cuh"
#include "ops/cuda/shares.cuh"
#include "ops/cuda/sm90/block_scales.cuh"
#include "ops/cuda/sm90/read_ahead.cuh"
#include "ops/cuda/sm90/step.cuh"
#include "ops/cuda/sm90/streamed_epilogue.cuh"
#include "ops/cuda/sm90/streamed_prologue.cuh"

namespace octavo::ops::cuda::sm90 {
namespace {

constexpr int consumers = 2;
constexpr int consumer_rows = Streamed::tile_rows / consumers;
constexpr int consumer_warps = consumers * group_warps;
constexpr int threads = (consumer_warps + 3) * warp_size;
static_assert(Streamed::step_bytes == TensorMap::box_bytes && consumer_rows == 64 &&
              consumer_warps == streaming_warps);

struct Params {
  TensorMap x;
  TensorMap weights;
  Gemm gemm;
  Shares shares;
  Operand out;
  int outputs;  ///< its width
  StreamedGate gate;
};

template <int Tokens, bool HasBlocks, bool Gated>
struct Ring {
  using Weights = TileLayout<consumer_rows, Streamed::step_bytes>;
  using X = TileLayout<Tokens, Streamed::step_bytes>;
  static constexpr int tokens = Tokens;
  static constexpr bool has_blocks = HasBlocks;
  static constexpr bool is_gated = Gated;

  struct Stage {
    alignas(1024) std::byte weights[consumers][Weights::bytes];
    alignas(1024) std::byte x[X::bytes];
  };
  static constexpr int size = (222 << 10) / sizeof(Stage);
  static constexpr bool can_round = HasBlocks && !Gated && Tokens == Streamed::max_rounding_tokens;
  static_assert(!can_round || size >= Streamed::max_rounding_steps);

  Stage stages[size];
  WeightScale weight_scales[size];
  TokenScales<Tokens> token_scales[size];
  Peaks<Gated ? Tokens : 1> peaks[2];
  PhaseBarrier has_input;  ///< the previous kernel has ended
  PhaseBarrier has_weights[size];
  PhaseBarrier has_x[size];
  PhaseBarrier free[size];  ///< every consumer has read them
};

struct Task : Shares::Share {
  int stacked_row;
  int token;
  int tokens;
  bool is_gate;
};

template <bool Gated, class Visit>
__device__ __forceinline__ void for_each_task(const Params& p, Visit visit) {
  for_each_share(p.gemm, p.shares, [&](const Shares::Share& share, const RowGroup& group) {
#pragma unroll 1
    for (int part = 0; part < (Gated ? 2 : 1); ++part) {
      const int stacked_row = group.expert * p.gemm.weights.outputs + part * p.outputs + share.row;
      visit(Task{share, stacked_row, group.first_row, group.rows, Gated && part == 0});
    }
  });
}

/// Calls `copy(task, step, stage)` for each of the block's steps, as stages come free.
template <class Ring, class Copy>
__device__ __forceinline__ void feed(const Params& p, Ring& ring, Copy copy) {
  Cursor<Ring::size> at;
  for_each_task<Ring::is_gated>(p, [&](const Task& task) {
    for (int step = task.begin; step < task.end; ++step, at = at.next()) {
      ring.free[at.stage].wait(at.lap ^ 1);
      copy(task, step, at.stage);
    }
  });
}

/// Four steps in flight from each block keep memory busy, unless blocks are few or small, and more
/// would only queue. While the previous kernel runs, it keeps to half, or that one's few reads
/// would wait behind them.
template <class Ring>
__device__ __forceinline__ void feed_weights(const Params& p, Ring& ring) {
  Cursor<Ring::size> oldest;
  int started = 0;
  int landed = 0;
  const int most = p.shares.blocks * p.shares.tile_rows < 64 * Streamed::tile_rows ? 8 : 4;
  static_assert(Ring::size > 8);
  feed(p, ring, [&](const Task& task, int step, int stage) {
    const bool holds_back =
        started < Ring::size && !p.gemm.groups.are_new && !ring.has_input.has_ended(0);
    if (started - landed == (holds_back ? most / 2 : most)) {
      ring.has_weights[oldest.stage].wait(oldest.lap);
      oldest = oldest.next();
      ++landed;
    }
    ++started;
    p.weights.copy<Reuse::unlikely>(task.stacked_row, step, ring.stages[stage].weights,
                                    ring.has_weights[stage]);
    if constexpr (Ring::has_blocks) {
      ring.weight_scales[stage].fetch(p.gemm.weights, task.stacked_row, step,
                                      ring.has_weights[stage]);
    }
  });
}

/// `feed` for what the previous kernel wrote. It waits as late as can be, with its first task
/// known.
template <class Ring, class Copy>
__device__ __forceinline__ void feed_input(const Params& p, Ring& ring, Copy copy) {
  bool has_waited = false;
  feed(p, ring, [&](const Task& task, int step, int stage) {
    if (!has_waited) await_previous_kernel();
    has_waited = true;
    copy(task, step, stage);
  });
}

/// One warpgroup's walk through the ring.
template <DType Format, class Ring>
class Consumer {
 public:
  static constexpr int columns = Ring::tokens / 4;
  using Sums = float[2][columns];

  __device__ __forceinline__ Consumer(const Params& p, Ring& ring) : p_(p), ring_(ring) {}

  __device__ __forceinline__ void compute(const Task& task) {
    Sums sums = {};
    if constexpr (Ring::has_blocks) {
      constexpr bool has_room = columns < 16;  // registers for two steps, and for other kernels
      int step = task.begin;
      for (; has_room && step + 2 <= task.end; step += 2) add_blocks<2>(step, sums);
      for (; step < task.end; ++step) add_blocks<1>(step, sums);
    } else {
      add_rows(task, sums);
    }
    const OutputTile tile{task.split * p_.gemm.x.rows() + task.token, task.tokens, task.row,
                          min(p_.outputs - task.row, p_.shares.tile_rows), p_.outputs};
    if constexpr (Ring::is_gated) {
      if (task.is_gate) return keep_gate(sums);
#pragma unroll
      for (int i = 0; i < 2 * columns; ++i) gated_[i % 2][i / 2] *= sums[i % 2][i / 2];
      if (p_.out.format.rounding == Rounding::none)
        return store_sums(p_.out.elements, tile, gated_);
      store_codes(p_.out, tile, gated_, ring_.peaks[parity_ ^= 1]);
    } else {
      store_sums(p_.out.elements, tile, sums);
    }
  }

 private:
  __device__ __forceinline__ void keep_gate(const Sums& sums) {
    const auto keep = [&](auto activated) {
#pragma unroll
      for (int i = 0; i < 2 * columns; ++i) gated_[i % 2][i / 2] = activated(sums[i % 2][i / 2]);
    };
    const Activation activation = p_.gate.activation;
    if (!p_.gate.is_rough) {
      keep([&](float x) { return activate(activation, x); });
    } else if (activation == Activation::silu) {
      keep([](float x) { return activate_roughly<Activation::silu>(x); });
    } else {
      keep([](float x) { return activate_roughly<Activation::gelu_tanh>(x); });
    }
  }

  /// Queues the next step's products, and returns its stage.
  template <bool Add>
  __device__ __forceinline__ int start_next(Sums& sums) {
    const int stage = at_.stage;
    const MatrixDescriptor<typename Ring::Weights> weights(ring_.stages[stage].weights[consumer_]);
    const MatrixDescriptor<typename Ring::X> x(ring_.stages[stage].x);
    ring_.has_x[stage].wait(at_.lap);
    ring_.has_weights[stage].wait(at_.lap);
    start_step<Format, Add>(weights, x, sums);
    at_ = at_.next();
    return stage;
  }

  /// All of a task's steps, for weights and tokens that have at most one scale each.
  __device__ __forceinline__ void add_rows(const Task& task, Sums& sums) {
    const Gemm& gemm = p_.gemm;
    float token_scales[columns];
#pragma unroll
    for (int i = 0; i < columns; ++i) {
      const int token = task.token + min(accumulator_column(lane_index(), i), task.tokens - 1);
      token_scales[i] = gemm.x.scales == nullptr ? 1 : gemm.x.scales[token];
    }
    float row_scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int within = min(OutputTile::own_row() + 8 * half, p_.outputs - 1 - task.row);
      row_scales[half] =
          gemm.weights.scales == nullptr ? 1 : gemm.weights.scales[task.stacked_row + within];
    }

    int previous = 0;
    for (int step = task.begin; step < task.end; ++step) {
      const int stage = start_next<true>(sums);
      await_products<1>(sums);
      if (step > task.begin) ring_.free[previous].arrive();
      previous = stage;
    }
    await_products<0>(sums);
    ring_.free[previous].arrive();
#pragma unroll
    for (int i = 0; i < 2 * columns; ++i) {
      sums[i % 2][i / 2] =
          sums[i % 2][i / 2] * (token_scales[i / 2] * gemm.weights.factor) * row_scales[i % 2];
    }
  }

  /// One or two steps with block scales. The second's products run while the first's are scaled.
  template <int Steps>
  __device__ __forceinline__ void add_blocks(int step, Sums& sums) {
    const int first = start_next<false>(parts_[0]);
    if constexpr (Steps == 2) {
      const int second = start_next<false>(parts_[1]);
      add_scaled<1>(first, step, parts_[0], sums);
      add_scaled<0>(second, step + 1, parts_[1], sums);
    } else {
      add_scaled<0>(first, step, parts_[0], sums);
    }
  }

  template <int Pending>
  __device__ __forceinline__ void add_scaled(int stage, int step, Sums& part, Sums& sums) {
    const float weight_scale = ring_.weight_scales[stage].of(step);
    float scales[columns];
#pragma unroll
    for (int i = 0; i < columns; ++i) {
      scales[i] =
          weight_scale * ring_.token_scales[stage].values[accumulator_column(lane_index(), i)];
    }
    finish_reading_scales();
    await_products<Pending>(part);
    ring_.free[stage].arrive();
#pragma unroll
    for (int i = 0; i < 2 * columns; ++i)
      sums[i % 2][i / 2] = fmaf(part[i % 2][i / 2], scales[i / 2], sums[i % 2][i / 2]);
  }

  const Params& p_;
  Ring& ring_;
  const int consumer_ = group_index();
  Cursor<Ring::size> at_;
  Sums parts_[2] = {};  ///< the unscaled sums of a step each
  Sums gated_ = {};
  int parity_ = 0;
};

template <DType Format, class Ring>
__global__ void __launch_bounds__(threads, 1)
    streamed_gemm_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& ring = *reinterpret_cast<Ring*>(memory);
  const Gemm& gemm = p.gemm;
  if (!gemm.groups.are_new) release_next_kernel();
  const bool rounds = Ring::can_round && gemm.unrounded.data != nullptr;
  const int busy_warps = p.shares.tile_rows / consumer_rows * group_warps;
  if (threadIdx.x < Ring::size) {
    ring.has_weights[threadIdx.x].initialise(Ring::has_blocks ? 2 : 1);
    ring.has_x[threadIdx.x].initialise(Ring::has_blocks && !rounds ? 2 : 1);
    ring.free[threadIdx.x].initialise(busy_warps);
    publish_to_tensor_cores();
  }
  if (threadIdx.x == threads - 1) {
    ring.has_input.initialise(consumer_warps);
    p.weights.prepare();
    p.x.prepare();
  }
  __syncthreads();  // the barriers exist

  const int warp = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0);
  if (warp < consumer_warps) {
    if (rounds) {
      const InputRounder rounder(gemm.unrounded, p.shares[static_cast<int>(blockIdx.x)]);
      await_previous_kernel();
      rounder.fill(ring);
    } else {
      await_previous_kernel();
    }
    ring.has_input.arrive();
    if (warp >= busy_warps) return;
    Consumer<Format, Ring> consumer(p, ring);
    for_each_task<Ring::is_gated>(p, [&](const Task& task) { consumer.compute(task); });
  } else if (lane_index() != 0) {
    return;
  } else if (warp == consumer_warps) {
    feed_weights(p, ring);
  } else if (warp == consumer_warps + 1) {
    if (rounds) {  // the consumers see to x themselves
      return feed(p, ring,
                  [&](const Task&, int, int stage) { ring.has_x[stage].arrive_in_block(0); });
    }
    feed_input(p, ring, [&](const Task& task, int step, int stage) {
      p.x.copy<Reuse::likely>(task.token, step, ring.stages[stage].x, ring.has_x[stage]);
    });
  } else {
    if (gemm.groups.are_new) {
      read_first_experts(p.weights, gemm, p.shares, Ring::is_gated ? 2 : 1, ring.has_input);
    } else if (gemm.next_weights.data != nullptr) {
      read_next_weights(gemm.next_weights, [&] { return ring.has_input.has_ended(0); });
    }
    if (Ring::has_blocks && !rounds) {
      feed_input(p, ring, [&](const Task& task, int step, int stage) {
        ring.token_scales[stage].fetch(gemm.x, task.token, task.tokens, step, ring.has_x[stage]);
      });
    }
  }
}

template <DType Format, bool HasBlocks, bool Gated, int Tokens = 16>
void launch_for_tokens(const Params& params, int tokens, cudaStream_t stream) {
  if constexpr (Tokens < Streamed::max_tokens) {
    if (tokens > Tokens)
      return launch_for_tokens<Format, HasBlocks, Gated, 2 * Tokens>(params, tokens, stream);
  }
  using R = Ring<Tokens, HasBlocks, Gated>;
  static_assert(sizeof(R) <= 227 << 10, "all that Hopper gives a block");
  launch_early(streamed_gemm_kernel<Format, R>,
               {static_cast<unsigned>(params.shares.blocks), threads, sizeof(R)}, stream, params);
}

template <bool Gated>
void launch(const Gemm& gemm, const Shares& shares, StreamedGate gate, const Operand& out,
            cudaStream_t stream) {
  const int tokens = shares.height;
  const Params params{.x = {gemm.x.elements, tokens},
                      .weights = {gemm.weights.elements, shares.tile_rows},
                      .gemm = gemm,
                      .shares = shares,
                      .out = out,
                      .outputs = gemm.weights.outputs / (Gated ? 2 : 1),
                      .gate = gate};
  if (gemm.weights.method == Method::block_scaled)
    return launch_for_tokens<DType::e4m3, true, Gated>(params, tokens, stream);
  switch (gemm.weights.elements.dtype) {
    case DType::e4m3: return launch_for_tokens<DType::e4m3, false, Gated>(params, tokens, stream);
    case DType::bf16: return launch_for_tokens<DType::bf16, false, Gated>(params, tokens, stream);
    default: return launch_for_tokens<DType::f16, false, Gated>(params, tokens, stream);
  }
}

}  // namespace

void multiply_streamed(const Gemm& gemm, const Shares& shares, const TensorView& out,
                       cudaStream_t stream) {
  launch<false>(gemm, shares, {}, {out}, stream);
}

void gate_streamed(const Gemm& gemm, const Shares& shares, StreamedGate gate, const Operand& out,
                   cudaStream_t stream) {
  launch<true>(gemm, shares, gate, out, stream);
}

}  // namespace octavo::ops::cuda::sm90
