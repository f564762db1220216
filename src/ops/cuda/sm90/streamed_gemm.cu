// One thread streams weights through a ring in shared memory, another adds the matching columns of
// x, and two warpgroups multiply them, with the weights as `wgmma`'s 64-row side. The weights do
// not wait for the previous kernel, so memory stays busy while that one runs. If the wait is long,
// a third thread starts on the next GEMM's weights; afterwards it fetches the block scales of x.

#include "ops/cuda/sm90/streamed_gemm.h"

#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/sm90/wgmma.cuh"
#include "ops/cuda/block.cuh"
#include "ops/cuda/costs.h"
#include "ops/cuda/sm90/block_scales.cuh"

namespace octavo::ops::cuda::sm90 {
namespace {

constexpr int consumers = 2;
constexpr int consumer_rows = Shares::tile_rows / consumers;
constexpr int consumer_warps = consumers * group_warps;
constexpr int threads = (consumer_warps + 3) * warp_size;
static_assert(Shares::step_bytes == TensorMap::box_bytes && consumer_rows == 64);

struct Params {
  TensorMap x;
  TensorMap weights;
  Gemm gemm;
  Shares shares;
  TensorView out;
  int k_pack, k_ahead, k_flight, k_room;
};

template <int Tokens, bool HasBlocks>
struct Ring {
  using Weights = TileLayout<consumer_rows, Shares::step_bytes>;
  using X = TileLayout<Tokens, Shares::step_bytes>;
  using Sums = float[2][Tokens / 4];
  static constexpr int tokens = Tokens;
  static constexpr bool has_blocks = HasBlocks;

  struct Stage {
    alignas(1024) std::byte weights[consumers][Weights::bytes];
    alignas(1024) std::byte x[X::bytes];
  };
  static constexpr int size = (224 << 10) / sizeof(Stage);

  Stage stages[size];
  WeightScale weight_scales[size];
  TokenScales<Tokens> token_scales[size];
  PhaseBarrier has_input;  ///< the previous kernel has ended
  PhaseBarrier has_weights[size];
  PhaseBarrier has_x[size];
  PhaseBarrier free[size];  ///< every consumer has read them
};

struct Task : Shares::Share {
  int stacked_row;
  int token;
  int tokens;
};

template <class Visit>
__device__ __forceinline__ void for_each_task(const Params& p, Visit visit) {
  const Groups& groups = p.gemm.groups;
  const int count = groups.list == nullptr ? 0 : __ldcg(groups.count);
  for (int index = blockIdx.x; index < p.shares.count; index += p.shares.blocks) {
    const Shares::Share share = p.shares[index];
    const int token = share.group * Shares::max_tokens;
    RowGroup group{0, token, min(Shares::max_tokens, static_cast<int>(p.gemm.x.rows()) - token)};
    if (groups.list != nullptr) {
      group = bits_as<RowGroup>(__ldcg(reinterpret_cast<const int4*>(groups.list + share.group)));
      if (share.group >= count) return;
    }
    visit(Task{share, group.expert * p.gemm.weights.outputs + share.row, group.first_row,
               group.rows});
  }
}

/// Calls `copy(task, step, stage)` for each of the block's steps, as stages come free.
template <class Ring, class Copy>
__device__ __forceinline__ void feed(const Params& p, Ring& ring, Copy copy) {
  Cursor<Ring::size> at;
  for_each_task(p, [&](const Task& task) {
    for (int step = task.begin; step < task.end; ++step, at = at.next()) {
      ring.free[at.stage].wait(at.lap ^ 1);
      copy(task, step, at.stage);
    }
  });
}

/// Four steps in flight from each block fill the bus, and more would only queue. While the
/// previous kernel runs, it keeps to two, or that one's few reads would wait behind them.
template <class Ring>
__device__ __forceinline__ void feed_weights(const Params& p, Ring& ring) {
  Cursor<Ring::size> oldest;
  int started = 0;
  int landed = 0;
  feed(p, ring, [&](const Task& task, int step, int stage) {
    const bool holds_back =
        started < Ring::size && !p.gemm.groups.are_new && !ring.has_input.has_ended(0);
    if (started - landed == (holds_back ? 2 : p.k_flight)) {
      ring.has_weights[oldest.stage].wait(oldest.lap);
      oldest = oldest.next();
      ++landed;
    }
    ++started;
    p.weights.copy<Reuse::unlikely>(p.k_pack ? task.stacked_row * p.shares.steps + step * 128 : task.stacked_row, p.k_pack ? 0 : step, ring.stages[stage].weights,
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

/// Brings rows of the next GEMM's weights into L2, until this GEMM's input is ready. They are
/// scattered, so that each of its boxes will draw on both L2 and memory.
__device__ __forceinline__ void read_ahead(const TensorView& next, const PhaseBarrier& has_input,
                                           unsigned room) {
  constexpr unsigned scatter = 2531;  // a prime
  constexpr int bytes_per_cycle = 8;  // any faster, and attention loses as much as is gained
  const auto rows = static_cast<unsigned>(next.shape[0]);
  const auto row_bytes = static_cast<unsigned>(next.shape[1] * size_of(next.dtype));
  std::int64_t due = clock64();
  for (unsigned i = blockIdx.x; i < min(rows, room / row_bytes); i += gridDim.x) {
    do {
      if (has_input.has_ended(0)) return;
    } while (clock64() < due);
    prefetch_bulk(
        static_cast<const std::byte*>(next.data) + i * scatter % rows * std::size_t{row_bytes},
        row_bytes);
    due += row_bytes / bytes_per_cycle;
  }
}

/// Brings the first groups' next weights into L2, so that memory stays busy between the kernels.
__device__ __forceinline__ void read_experts_ahead(const Gemm& gemm, int room) {
  constexpr int piece_bytes = 16 << 10;
  const TensorView& next = gemm.next_weights;
  const int experts = static_cast<int>(gemm.weights.elements.shape[0]) / gemm.weights.outputs;
  const std::int64_t expert_bytes =
      static_cast<int>(next.shape[0]) / experts * next.shape[1] * size_of(next.dtype);
  const auto pieces = static_cast<int>(expert_bytes / piece_bytes);
  const int end = min(min(__ldcg(gemm.groups.count), room) * pieces, room / piece_bytes);
  for (int i = blockIdx.x; i < end; i += gridDim.x) {
    const int expert = __ldcg(&gemm.groups.list[i / pieces].expert);
    prefetch_bulk(
        static_cast<const std::byte*>(next.data) + expert * expert_bytes + i % pieces * piece_bytes,
        piece_bytes);
  }
}

/// One warpgroup's walk through the ring.
template <DType Format, class Ring>
class Consumer {
 public:
  using Sums = typename Ring::Sums;
  static constexpr int columns = Ring::tokens / 4;

  __device__ __forceinline__ Consumer(const Params& p, Ring& ring) : p_(p), ring_(ring) {}

  __device__ __forceinline__ void compute(const Task& task) {
    const int row = consumer_ * consumer_rows + warp_ * 16 + lane_index() / 4;
    Sums sums = {};
    if constexpr (Ring::has_blocks) {
      int step = task.begin;
      for (; step + 2 <= task.end; step += 2) add_blocks<2>(step, sums);
      if (step < task.end) add_blocks<1>(step, sums);
    } else {
      add_rows(task, row, sums);
    }
    store(task, row, sums);
  }

 private:
  /// Queues the next step's products, and returns its stage.
  template <bool Add>
  __device__ __forceinline__ int start_step(Sums& sums) {
    const int stage = at_.stage;
    const MatrixDescriptor<typename Ring::Weights> weights(ring_.stages[stage].weights[consumer_]);
    const MatrixDescriptor<typename Ring::X> x(ring_.stages[stage].x);
    ring_.has_x[stage].wait(at_.lap);
    ring_.has_weights[stage].wait(at_.lap);
    pin(sums);
    begin_products();
    multiply_shared<Format, Add>(weights.columns_from(0), x.columns_from(0), sums);
#pragma unroll
    for (int byte = 32; byte < Shares::step_bytes; byte += 32) {
      multiply_shared<Format, true>(weights.columns_from(byte), x.columns_from(byte), sums);
    }
    commit_products();
    at_ = at_.next();
    return stage;
  }

  /// All of a task's steps, for weights and tokens that have at most one scale each.
  __device__ __forceinline__ void add_rows(const Task& task, int row, Sums& sums) {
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
      const int within = min(row + 8 * half, gemm.weights.outputs - 1 - task.row);
      row_scales[half] =
          gemm.weights.scales == nullptr ? 1 : gemm.weights.scales[task.stacked_row + within];
    }

    int previous = 0;
    for (int step = task.begin; step < task.end; ++step) {
      const int stage = start_step<true>(sums);
      await_products<1>(sums);
      if (step > task.begin) ring_.free[previous].arrive();
      previous = stage;
    }
    await_products<0>(sums);
    ring_.free[previous].arrive();
#pragma unroll
    for (int i = 0; i < 2 * columns; ++i) {
      sums[i % 2][i / 2] =
          sums[i % 2][i / 2] * (gemm.weights.factor * row_scales[i % 2]) * token_scales[i / 2];
    }
  }

  /// One or two steps with block scales. The second's products run while the first's are scaled.
  template <int Steps>
  __device__ __forceinline__ void add_blocks(int step, Sums& sums) {
    const int first = start_step<false>(parts_[0]);
    if constexpr (Steps == 2) {
      const int second = start_step<false>(parts_[1]);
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
    await_products<Pending>(part);
    ring_.free[stage].arrive();
#pragma unroll
    for (int i = 0; i < 2 * columns; ++i)
      sums[i % 2][i / 2] = fmaf(part[i % 2][i / 2], scales[i / 2], sums[i % 2][i / 2]);
  }

  __device__ __forceinline__ void store(const Task& task, int row, const Sums& sums) const {
    const int outputs = p_.gemm.weights.outputs;
    const std::int64_t corner =
        (task.split * p_.gemm.x.rows() + task.token) * outputs + task.row + row;
#pragma unroll
    for (int i = 0; i < 2 * columns; ++i) {
      const int token = accumulator_column(lane_index(), i / 2);
      if (token >= task.tokens || task.row + row + i % 2 * 8 >= outputs) continue;
      store_element(p_.out, corner + (token * outputs + i % 2 * 8), sums[i % 2][i / 2]);
    }
  }

  const Params& p_;
  Ring& ring_;
  const int consumer_ = group_index();
  const int warp_ = warp_index();
  Cursor<Ring::size> at_;
  Sums parts_[2] = {};  ///< the unscaled sums of a step each
};

template <DType Format, class Ring>
__global__ void __launch_bounds__(threads, 1)
    streamed_gemm_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& ring = *reinterpret_cast<Ring*>(memory);
  if (threadIdx.x < Ring::size) {
    ring.has_weights[threadIdx.x].initialise(Ring::has_blocks ? 2 : 1);
    ring.has_x[threadIdx.x].initialise(Ring::has_blocks ? 2 : 1);
    ring.free[threadIdx.x].initialise(consumer_warps);
    publish_to_tensor_cores();
  }
  if (threadIdx.x == threads - 1) {
    ring.has_input.initialise(consumer_warps);
    p.weights.prepare();
    p.x.prepare();
  }
  __syncthreads();  // the barriers exist
  const Gemm& gemm = p.gemm;
  if (gemm.groups.are_new) await_previous_kernel();
  release_next_kernel();

  const int warp = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0);
  if (warp < consumer_warps) {
    await_previous_kernel();
    ring.has_input.arrive();
    Consumer<Format, Ring> consumer(p, ring);
    for_each_task(p, [&](const Task& task) { consumer.compute(task); });
  } else if (lane_index() != 0) {
    return;
  } else if (warp == consumer_warps) {
    feed_weights(p, ring);
    if (gemm.groups.are_new) read_experts_ahead(gemm, p.k_ahead);
  } else if (warp == consumer_warps + 1) {
    feed_input(p, ring, [&](const Task& task, int step, int stage) {
      p.x.copy<Reuse::likely>(task.token, step, ring.stages[stage].x, ring.has_x[stage]);
    });
  } else {
    if (gemm.next_weights.data != nullptr && !gemm.groups.are_new)
      read_ahead(gemm.next_weights, ring.has_input, p.k_room);
    if constexpr (Ring::has_blocks) {
      feed_input(p, ring, [&](const Task& task, int step, int stage) {
        ring.token_scales[stage].fetch(gemm.x, task.token, task.tokens, step, ring.has_x[stage]);
      });
    }
  }
}

template <DType Format, bool HasBlocks, int Tokens = 16>
void launch(const Params& params, int tokens, cudaStream_t stream) {
  if constexpr (Tokens < Shares::max_tokens) {
    if (tokens > Tokens) return launch<Format, HasBlocks, 2 * Tokens>(params, tokens, stream);
  }
  using R = Ring<Tokens, HasBlocks>;
  launch_early(streamed_gemm_kernel<Format, R>,
               {static_cast<unsigned>(params.shares.blocks), threads, sizeof(R)}, stream, params);
}

}  // namespace

void multiply_streamed(const Gemm& gemm, const Shares& shares, const TensorView& out,
                       cudaStream_t stream) {
  const int tallest = gemm.groups.list != nullptr ? gemm.groups.max_rows : Shares::max_tokens;
  const auto tokens = static_cast<int>(std::min<std::int64_t>(gemm.x.rows(), tallest));
  const Params params{.x = {gemm.x.elements, tokens},
                      .weights = {knob("K_PACK", 0) ? TensorView::dense(gemm.weights.elements.data, DType::e4m3, {}, {gemm.weights.elements.elements() / 128, 128}) : gemm.weights.elements, Shares::tile_rows},
                      .gemm = gemm,
                      .shares = shares,
                      .out = out,
                      .k_pack = (int)knob("K_PACK", 0), .k_ahead = (int)knob("K_AHEAD", 6) << 20,
                      .k_flight = (int)knob("K_FLIGHT", 4),
                      .k_room = (int)knob("K_ROOM", 20) << 20};
  if (gemm.weights.method == Method::block_scaled)
    return launch<DType::e4m3, true>(params, tokens, stream);
  switch (gemm.weights.elements.dtype) {
    case DType::e4m3: return launch<DType::e4m3, false>(params, tokens, stream);
    case DType::bf16: return launch<DType::bf16, false>(params, tokens, stream);
    default: return launch<DType::f16, false>(params, tokens, stream);
  }
}

}  // namespace octavo::ops::cuda::sm90
