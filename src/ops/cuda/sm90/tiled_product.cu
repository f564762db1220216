// Two blocks share each tile's weights, and each fetches one half of them for both. In a block, two
// warpgroups multiply 64 tokens by all 256 rows. For a gated product the halves are the gate's rows
// and the matching up rows, so that a thread holds both sums of a channel.

#include "ops/cuda/sm90/tiled_product.h"

#include <cooperative_groups.h>

#include "device/cuda/sm90/wgmma.cuh"
#include "ops/cuda/block.cuh"
#include "device/cuda/early_start.cuh"
#include "device/cuda/sm90/tensor_map.cuh"

namespace octavo::ops::cuda::sm90 {
namespace {

using namespace attention::cuda;
using namespace attention::cuda::sm90;
using attention::cuda::sm90::Operand;

constexpr int pair = 2;
constexpr int consumers = 2;
constexpr int consumer_warps = consumers * group_warps;
constexpr int threads = (consumer_warps + 1) * warp_size;
constexpr int block_tokens = Tiles::size / pair;
constexpr int consumer_tokens = block_tokens / consumers;
constexpr int warp_tokens = block_tokens / consumer_warps;
constexpr int half_columns = Tiles::size / 2;
constexpr int held = half_columns / 4;  ///< sums of a token and a half in each thread
constexpr int box_columns = TensorMap::box_bytes / 2;

using X = TileLayout<consumer_tokens, TensorMap::box_bytes>;
using Weights = TileLayout<Tiles::size, TensorMap::box_bytes>;
using Out = TileLayout<warp_tokens, 2 * half_columns>;
using Sums = float[2][2 * held];

struct Params {
  TensorMap x;
  TensorMap last_x;  ///< with a box no taller than the last tokens need
  TensorMap weights;
  TensorMap out;
  Factors factors;
  Tiles tiles;
  Ending ending;
  DType out_dtype;
  int tokens;
  int outputs;  ///< rows of weights
  int steps;

  /// The first row of weights in one half of the tile at `column`.
  __device__ __forceinline__ int first_row(int column, int half) const {
    return ending == Ending::gate ? (column + half * outputs) / 2 : column + half * half_columns;
  }
};

struct Shared {
  static constexpr int size = 4;

  struct Stage {
    alignas(1024) std::byte x[consumers][X::bytes];
    alignas(1024) std::byte weights[pair][Weights::bytes / pair];
  };

  Stage stages[size];
  alignas(1024) std::byte out[consumer_warps][Out::bytes];
  PhaseBarrier full[size];  ///< the tokens and both halves of the weights have landed
  PhaseBarrier free[size];  ///< every consumer of both blocks has read them
};

__device__ __forceinline__ int member() { return blockIdx.x % pair; }

/// A block's part of a tile. Of a half tile, only the first consumer gets any tokens.
struct Part {
  int token;
  int end;  ///< of its tokens, which may come before their start
  int column;
};

template <class Visit>
__device__ __forceinline__ void for_each_part(const Params& p, Visit visit) {
  for (int index = blockIdx.x / pair; index < p.tiles.count(); index += gridDim.x / pair) {
    const Tiles::Tile tile = p.tiles[index];
    const int token = tile.token + member() * tile.height / pair;
    visit(Part{token, min(token + tile.height / pair, p.tokens), tile.column});
  }
}

__device__ __forceinline__ void produce(const Params& p, Shared& shared) {
  Cursor<Shared::size> at;
  for_each_part(p, [&](Part part) {
    const int row = p.first_row(part.column, member());
    for (int step = 0; step < p.steps; ++step, at = at.next()) {
      Shared::Stage& stage = shared.stages[at.stage];
      PhaseBarrier& full = shared.full[at.stage];
      shared.free[at.stage].wait(at.lap ^ 1);
      p.weights.copy_to_pair(row, step, stage.weights[member()], full);
#pragma unroll
      for (int consumer = 0; consumer < consumers; ++consumer) {
        const int token = part.token + consumer * consumer_tokens;
        if (token >= part.end) {
          full.arrive_in_block(member());
        } else {
          const TensorMap& x = token + consumer_tokens <= part.end ? p.x : p.last_x;
          x.copy<Reuse::likely>(token, step, stage.x[consumer], full);
        }
      }
    }
  });
}

__device__ __forceinline__ void release(Shared& shared, int stage) {
  if (lane_index() < pair) shared.free[stage].arrive_in_block(lane_index());
}

/// For a consumer that has no tokens in the tile.
__device__ __forceinline__ void sit_out(int steps, Shared& shared, Cursor<Shared::size>& at) {
  for (int step = 0; step < steps; ++step, at = at.next()) {
    shared.full[at.stage].wait(at.lap);
    __syncwarp();  // or a slow lane might miss this lap
    release(shared, at.stage);
  }
}

/// Each step's products are queued before the previous step's are awaited.
template <DType Format>
__device__ __forceinline__ void multiply(int steps, Shared& shared, Cursor<Shared::size>& at,
                                         Sums& sums) {
  const int consumer = group_index();
  int previous = 0;
  for (int step = 0; step < steps; ++step, previous = at.stage, at = at.next()) {
    const Operand<X> x(shared.stages[at.stage].x[consumer]);
    const Operand<Weights> weights(shared.stages[at.stage].weights);
    shared.full[at.stage].wait(at.lap);
    pin(sums);
    begin_products();
#pragma unroll
    for (int byte = 0; byte < TensorMap::box_bytes; byte += 32) {
      multiply_shared<Format, true>(x.columns_from(byte), weights.columns_from(byte), sums);
    }
    commit_products();
    await_products<1>(sums);
    if (step > 0) release(shared, previous);
  }
  await_products<0>(sums);
  release(shared, previous);
}

/// By way of tanh, which takes one special function where the usual form takes two. It errs by at
/// most |x| / 4096, which is less than rounding x to 16 bits may move it.
__device__ __forceinline__ float silu(float x) {
  const float half = x / 2;
  float slope;
  asm("tanh.approx.f32 %0, %1;" : "=f"(slope) : "f"(half));
  return fmaf(half, slope, half);
}

/// Starts on the scales that `apply_scales` will need. `token` is the warp's first.
__device__ __forceinline__ void fetch_scales(const Params& p, int token, int column,
                                             float (&token_scales)[2]) {
  const Factors& factors = p.factors;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (factors.token_scales == nullptr) continue;
    token_scales[r] = factors.token_scales[min(token + 8 * r + lane_index() / 4, p.tokens - 1)];
  }
  const int row = min(p.first_row(column, warp_index() % 2) + 4 * lane_index(), p.outputs - 1);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(factors.weight_scales + row));
}

__device__ __forceinline__ void apply_scales(const Params& p, const float (&token_scales)[2],
                                             int column, Sums& sums) {
#pragma unroll
  for (int i = 0; i < 2 * held; i += 2) {
    const int row = p.first_row(column, i / held) + accumulator_column(lane_index(), i % held);
    const float2 scales =
        __ldg(reinterpret_cast<const float2*>(p.factors.weight_scales + min(row, p.outputs - 2)));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      sums[r][i] = sums[r][i] * (token_scales[r] * p.factors.scale) * scales.x;
      sums[r][i + 1] = sums[r][i + 1] * (token_scales[r] * p.factors.scale) * scales.y;
    }
  }
}

/// Leaves the results in the first half of the sums.
__device__ __forceinline__ void apply_gate(Sums& sums) {
#pragma unroll
  for (int i = 0; i < 2 * held; ++i) {
    sums[i % 2][i / 2] = sums[i % 2][held + i / 2] * silu(sums[i % 2][i / 2]);
  }
}

/// By way of the warp's own part of shared memory.
template <DType Type, int Half>
__device__ __forceinline__ void write_half(const Params& p, int token, int column, const Sums& sums,
                                           std::byte* buffer) {
  const auto packed = [&](int r, int i) {
    return device::cuda::pack_pair(Type, sums[r][Half * held + i], sums[r][Half * held + i + 1]);
  };
  if (lane_index() == 0) TensorMap::await_sources();
  __syncwarp();  // the previous half has left the buffer
#pragma unroll
  for (int i = 0; i < held; i += 4) {
    store_four_matrices(
        shared_address(buffer) + Out::offset(lane_index() % 16, i / 2 + lane_index() / 16),
        {{packed(0, i), packed(1, i), packed(0, i + 2), packed(1, i + 2)}});
  }
  publish_to_tensor_cores();
  __syncwarp();  // this one is in it
  if (lane_index() != 0) return;
  for (int panel = 0; panel < half_columns / box_columns; ++panel) {
    const int box = p.first_row(column, Half) / box_columns + panel;
    const std::byte* source = buffer + panel * Out::panel_bytes;
    p.ending == Ending::add ? p.out.add(token, box, source) : p.out.store(token, box, source);
  }
}

template <DType Format, bool Gated>
__device__ __forceinline__ void consume(const Params& p, Shared& shared, int warp) {
  constexpr bool is_scaled = Format == DType::e4m3;
  Cursor<Shared::size> at;
  for_each_part(p, [&](Part part) {
    if (part.token + warp / group_warps * consumer_tokens >= part.end) {
      return sit_out(p.steps, shared, at);
    }
    const int token = part.token + warp * warp_tokens;
    const int column = part.column;
    float token_scales[2] = {1, 1};
    if constexpr (is_scaled) fetch_scales(p, token, column, token_scales);
    Sums sums = {};
    multiply<Format>(p.steps, shared, at, sums);
    if constexpr (is_scaled) apply_scales(p, token_scales, column, sums);
    if constexpr (Gated) apply_gate(sums);
    device::cuda::with_16_bit_type(p.out_dtype, [&](auto type) {
      write_half<type.value, 0>(p, token, column, sums, shared.out[warp]);
      if constexpr (!Gated) write_half<type.value, 1>(p, token, column, sums, shared.out[warp]);
    });
  });
  if (lane_index() == 0) TensorMap::await_stores();
}

template <DType Format, bool Gated>
__global__ void __cluster_dims__(pair) __launch_bounds__(threads, 1)
    tiled_product_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < Shared::size) {
    shared.full[threadIdx.x].initialise(1 + consumers);
    shared.free[threadIdx.x].initialise(pair * consumer_warps);
    publish_to_tensor_cores();
  }
  cooperative_groups::this_cluster().sync();  // both blocks' barriers exist
  await_inputs();

  const int warp = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0);
  if (warp < consumer_warps) {
    consume<Format, Gated>(p, shared, warp);
  } else if (lane_index() == 0) {
    produce(p, shared);
  }
  __syncwarp();
  cooperative_groups::this_cluster().sync();  // neither block arrives at the other's any more
}

template <bool Gated>
auto kernel_for(DType format) {
  return format == DType::e4m3   ? tiled_product_kernel<DType::e4m3, Gated>
         : format == DType::bf16 ? tiled_product_kernel<DType::bf16, Gated>
                                 : tiled_product_kernel<DType::f16, Gated>;
}

}  // namespace

void multiply_tiled(const Factors& factors, const Tiles& tiles, Ending ending,
                    const TensorView& out, cudaStream_t stream) {
  const DType format = factors.weights.dtype;
  const auto row_bytes = static_cast<int>(factors.x.shape[1] * size_of(format));
  const auto tokens = static_cast<int>(factors.x.shape[0]);
  const Params params{.x = {factors.x, consumer_tokens},
                      .last_x = {factors.x, (tokens - 1) % consumer_tokens + 1},
                      .weights = {factors.weights, half_columns},
                      .out = {out, warp_tokens},
                      .factors = factors,
                      .tiles = tiles,
                      .ending = ending,
                      .out_dtype = out.dtype,
                      .tokens = tokens,
                      .outputs = static_cast<int>(factors.weights.shape[0]),
                      .steps = ceil_div(row_bytes, TensorMap::box_bytes)};
  const auto kernel = ending == Ending::gate ? kernel_for<true>(format) : kernel_for<false>(format);
  const unsigned blocks = pair * std::min(tiles.count(), tiles.pairs);
  launch_early(kernel, {blocks, threads, sizeof(Shared)}, stream, params);
}

}  // namespace octavo::ops::cuda::sm90
