// One thread streams weights through a ring in shared memory, another adds the matching columns of
// x, and two warpgroups multiply them, with the weights as `wgmma`'s 64-row side. The weights do
// not wait for the previous kernel, so memory stays busy while that one runs. If the wait is long,
// a third thread starts on the next product's weights.

#include "ops/cuda/sm90/streamed_product.h"

#include "device/cuda/sm90/wgmma.cuh"
#include "ops/cuda/block.cuh"
#include "device/cuda/early_start.cuh"
#include "device/cuda/sm90/tensor_map.cuh"

namespace octavo::ops::cuda::sm90 {
namespace {

using namespace attention::cuda;
using namespace attention::cuda::sm90;
using attention::cuda::sm90::Operand;

constexpr int consumers = 2;
constexpr int consumer_rows = Shares::tile_rows / consumers;
constexpr int consumer_warps = consumers * group_warps;
constexpr int threads = (consumer_warps + 3) * warp_size;
static_assert(Shares::step_bytes == TensorMap::box_bytes && consumer_rows == 64);

struct Params {
  TensorMap x;
  TensorMap weights;
  Factors factors;
  Shares shares;
  TensorView out;
};

template <int Tokens>
struct Ring {
  using Weights = TileLayout<consumer_rows, Shares::step_bytes>;
  using X = TileLayout<Tokens, Shares::step_bytes>;

  struct Stage {
    alignas(1024) std::byte weights[consumers][Weights::bytes];
    alignas(1024) std::byte x[X::bytes];
  };
  static constexpr int size = (226 << 10) / sizeof(Stage);

  Stage stages[size];
  PhaseBarrier has_input;  ///< the previous kernel has ended
  PhaseBarrier has_weights[size];
  PhaseBarrier has_x[size];
  PhaseBarrier free[size];  ///< every consumer has read them
};

/// Calls `copy(share, step, stage)` for each of the block's steps, as stages come free.
template <class Ring, class Copy>
__device__ __forceinline__ void feed(const Shares& shares, Ring& ring, Copy copy) {
  Cursor<Ring::size> at;
  for (int index = blockIdx.x; index < shares.count; index += shares.blocks) {
    const Shares::Share share = shares[index];
    for (int step = share.begin; step < share.end; ++step, at = at.next()) {
      ring.free[at.stage].wait(at.lap ^ 1);
      copy(share, step, at.stage);
    }
  }
}

/// Four steps in flight from each block fill the bus, and more would only queue. While the
/// previous kernel runs, it keeps to two, or that one's few reads would wait behind them.
template <class Ring>
__device__ __forceinline__ void feed_weights(const Params& p, Ring& ring) {
  Cursor<Ring::size> oldest;
  int started = 0;
  int landed = 0;
  feed(p.shares, ring, [&](Shares::Share share, int step, int stage) {
    const bool holds_back = started < Ring::size && !ring.has_input.has_ended(0);
    if (started - landed == (holds_back ? 2 : 4)) {
      ring.has_weights[oldest.stage].wait(oldest.lap);
      oldest = oldest.next();
      ++landed;
    }
    ++started;
    p.weights.copy<Reuse::unlikely>(share.row, step, ring.stages[stage].weights,
                                    ring.has_weights[stage]);
  });
}

template <class Ring>
__device__ __forceinline__ void feed_x(const Params& p, Ring& ring) {
  bool has_waited = false;  // as late as can be, with the first share worked out
  feed(p.shares, ring, [&](Shares::Share, int step, int stage) {
    if (!has_waited) device::cuda::await_previous_kernel();
    has_waited = true;
    p.x.copy<Reuse::likely>(0, step, ring.stages[stage].x, ring.has_x[stage]);
  });
}

/// Brings rows of the next product's weights into L2, until this product's input is ready. They are
/// scattered, so that each of its boxes will draw on both L2 and memory.
__device__ __forceinline__ void read_ahead(const TensorView& next, const PhaseBarrier& has_input) {
  constexpr unsigned room = 20 << 20;
  constexpr unsigned scatter = 2531;  // a prime
  constexpr int bytes_per_cycle = 8;  // any faster, and attention loses as much as is gained
  const auto rows = static_cast<unsigned>(next.shape[0]);
  const auto row_bytes = static_cast<unsigned>(next.shape[1] * size_of(next.dtype));
  std::int64_t due = clock64();
  for (unsigned i = blockIdx.x; i < min(rows, room / row_bytes); i += gridDim.x) {
    do {
      if (has_input.has_ended(0)) return;
    } while (clock64() < due);
    const auto* row =
        static_cast<const std::byte*>(next.data) + i * scatter % rows * std::size_t{row_bytes};
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(row_bytes));
    due += row_bytes / bytes_per_cycle;
  }
}

template <DType Format, int Tokens>
__device__ __forceinline__ void consume(const Params& p, Ring<Tokens>& ring) {
  using R = Ring<Tokens>;
  constexpr int columns = Tokens / 4;
  const Factors& factors = p.factors;
  const auto tokens = static_cast<int>(factors.x.shape[0]);
  const auto rows = static_cast<int>(factors.weights.shape[0]);
  const int consumer = group_index();

  float token_scales[columns];
#pragma unroll
  for (int i = 0; i < columns; ++i) {
    const int token = min(accumulator_column(lane_index(), i), tokens - 1);
    token_scales[i] = factors.token_scales == nullptr ? 1 : factors.token_scales[token];
  }

  Cursor<R::size> at;
  for (int index = blockIdx.x; index < p.shares.count; index += p.shares.blocks) {
    const Shares::Share share = p.shares[index];
    const int row = share.row + consumer * consumer_rows + warp_index() * 16 + lane_index() / 4;
    float row_scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_scales[half] = factors.weight_scales == nullptr
                             ? 1
                             : factors.weight_scales[min(row + 8 * half, rows - 1)];
    }

    float sums[2][columns] = {};
    int previous = 0;
    for (int step = share.begin; step < share.end; ++step, previous = at.stage, at = at.next()) {
      const Operand<typename R::Weights> weights(ring.stages[at.stage].weights[consumer]);
      const Operand<typename R::X> x(ring.stages[at.stage].x);
      ring.has_x[at.stage].wait(at.lap);
      ring.has_weights[at.stage].wait(at.lap);
      pin(sums);
      begin_products();
#pragma unroll
      for (int byte = 0; byte < Shares::step_bytes; byte += 32) {
        multiply_shared<Format, true>(weights.columns_from(byte), x.columns_from(byte), sums);
      }
      commit_products();
      await_products<1>(sums);
      if (step > share.begin) ring.free[previous].arrive();
    }
    await_products<0>(sums);
    ring.free[previous].arrive();

#pragma unroll
    for (int i = 0; i < 2 * columns; ++i) {
      const int token = accumulator_column(lane_index(), i / 2);
      if (token >= tokens || row + i % 2 * 8 >= rows) continue;
      store_element(p.out, (share.split * tokens + token) * rows + row + i % 2 * 8,
                    sums[i % 2][i / 2] * (factors.scale * row_scales[i % 2]) * token_scales[i / 2]);
    }
  }
}

template <DType Format, int Tokens>
__global__ void __launch_bounds__(threads, 1)
    streamed_product_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte memory[];
  using R = Ring<Tokens>;
  auto& ring = *reinterpret_cast<R*>(memory);
  if (threadIdx.x < R::size) {
    ring.has_weights[threadIdx.x].initialise(1);
    ring.has_x[threadIdx.x].initialise(1);
    ring.free[threadIdx.x].initialise(consumer_warps);
    publish_to_tensor_cores();
  }
  if (threadIdx.x == threads - 1) {
    ring.has_input.initialise(consumer_warps);
    p.weights.prepare();
    p.x.prepare();
  }
  __syncthreads();  // the barriers exist
  device::cuda::release_next_kernel();

  const int warp = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0);
  if (warp < consumer_warps) {
    device::cuda::await_previous_kernel();
    ring.has_input.arrive();
    consume<Format>(p, ring);
  } else if (lane_index() != 0) {
    return;
  } else if (warp == consumer_warps) {
    feed_weights(p, ring);
  } else if (warp == consumer_warps + 1) {
    feed_x(p, ring);
  } else if (p.factors.next_weights.data != nullptr) {
    read_ahead(p.factors.next_weights, ring.has_input);
  }
}

template <DType Format, int Tokens = 16>
void launch(const Factors& factors, const Shares& shares, const TensorView& out,
            cudaStream_t stream) {
  if constexpr (Tokens < max_streamed_tokens) {
    if (factors.x.shape[0] > Tokens)
      return launch<Format, 2 * Tokens>(factors, shares, out, stream);
  }
  const Params params{.x = {factors.x, static_cast<int>(factors.x.shape[0])},
                      .weights = {factors.weights, Shares::tile_rows},
                      .factors = factors,
                      .shares = shares,
                      .out = out};
  launch_early(streamed_product_kernel<Format, Tokens>,
               {static_cast<unsigned>(shares.blocks), threads, sizeof(Ring<Tokens>)}, stream,
               params);
}

}  // namespace

void multiply_streamed(const Factors& factors, const Shares& shares, const TensorView& out,
                       cudaStream_t stream) {
  switch (factors.weights.dtype) {
    case DType::e4m3: return launch<DType::e4m3>(factors, shares, out, stream);
    case DType::bf16: return launch<DType::bf16>(factors, shares, out, stream);
    default: return launch<DType::f16>(factors, shares, out, stream);
  }
}

}  // namespace octavo::ops::cuda::sm90
