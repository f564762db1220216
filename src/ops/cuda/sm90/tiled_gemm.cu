// In a block, two warpgroups multiply 64 tokens each by 256 rows of weights. For a gated GEMM the
// halves of those are the gate's rows and the matching up rows, so that a thread holds both sums of
// a channel. Without experts, two blocks share each tile's weights, and each fetches one half of
// them for both.

#include "ops/cuda/sm90/tiled_gemm.h"

#include <cooperative_groups.h>

#include <cstddef>

#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "ops/cuda/sm90/block_scales.cuh"
#include "ops/cuda/sm90/step.cuh"
#include "ops/cuda/sm90/tiled_epilogue.cuh"

namespace octavo::ops::cuda::sm90 {
namespace {

constexpr int pair = 2;
constexpr int consumers = 2;
constexpr int consumer_warps = consumers * group_warps;
constexpr int block_tokens = Tiles::size / pair;
constexpr int consumer_tokens = block_tokens / consumers;
static_assert(warp_tokens * consumer_warps == block_tokens);

/// With block scales, a whole warpgroup produces, so that it can give its registers away.
template <bool HasBlocks>
constexpr int threads = (consumer_warps + (HasBlocks ? group_warps : 1)) * warp_size;

using X = TileLayout<consumer_tokens, TensorMap::box_bytes>;
using TileOfWeights = TileLayout<Tiles::size, TensorMap::box_bytes>;

struct Params {
  TensorMap x;
  TensorMap last_x;  ///< with a box no taller than the last tokens need
  TensorMap weights;
  TensorMap out;
  Gemm gemm;
  Tiles tiles;
  TiledEpilogue epilogue;
  int members;  ///< of a cluster
  int steps;

  __device__ __forceinline__ bool has_experts() const { return gemm.groups.list != nullptr; }

  /// The first row of weights in one half of the tile at `column`.
  __device__ __forceinline__ int first_row(int column, int half) const {
    return epilogue.kind == EpilogueKind::gate ? (column + half * gemm.weights.outputs) / 2
                                               : column + half * half_columns;
  }
};

struct Shared {
  static constexpr int size = 4;

  struct Stage {
    alignas(1024) std::byte x[consumers][X::bytes];
    alignas(1024) std::byte weights[2][TileOfWeights::bytes / 2];
  };

  Stage stages[size];
  alignas(1024) std::byte out[consumer_warps][HalfOfOutput::bytes];
  PhaseBarrier full[size];  ///< the tokens, both halves of the weights and any scales have landed
  PhaseBarrier free[size];  ///< every consumer of the cluster has read them
  // Without block scales these are left out, which leaves room for another kernel to start early.
  WeightScale weight_scales[size][2];
  TokenScales<block_tokens> token_scales[size];
};
static_assert(sizeof(Shared) <= 227 << 10, "all that Hopper gives a block");

using Place = Cursor<Shared::size>;

__device__ __forceinline__ int member(const Params& p) { return blockIdx.x & (p.members - 1); }

/// A block's part of a tile. Of a half tile, only the first consumer gets any tokens.
struct Part {
  int token;
  int end;  ///< of its tokens, which may come before their start
  int column;
  int first_stacked_row;  ///< of its expert
};

/// With experts, neighbouring blocks take one group's tiles, so that they read its tokens at the
/// same time.
template <class Visit>
__device__ __forceinline__ void for_each_part(const Params& p, Visit visit) {
  const Groups& groups = p.gemm.groups;
  const int columns = p.tiles.columns;
  const int count = p.has_experts() ? *groups.count * columns : p.tiles.count() * pair;
  for (int index = blockIdx.x; index < count; index += gridDim.x) {
    Part part;
    if (p.has_experts()) {
      const RowGroup group = groups.list[index / columns];
      prefetch_to_l1(groups.list + min(index + static_cast<int>(gridDim.x), count - 1) / columns);
      part = {group.first_row, group.first_row + group.rows, index % columns * Tiles::size,
              group.expert * p.gemm.weights.outputs};
    } else {
      const Tiles::Tile tile = p.tiles[index / pair];
      const int token = tile.token + member(p) * tile.height / pair;
      part = {token, min(token + tile.height / pair, static_cast<int>(p.gemm.x.rows())),
              tile.column, 0};
    }
    visit(part);
  }
}

/// Calls `copy(part, step, stage)` for each of the block's steps, as stages come free.
template <class Copy>
__device__ __forceinline__ void feed(const Params& p, Shared& shared, Copy copy) {
  Place at;
  for_each_part(p, [&](const Part& part) {
    for (int step = 0; step < p.steps; ++step, at = at.next()) {
      shared.free[at.stage].wait(at.lap ^ 1);
      copy(part, step, at.stage);
    }
  });
}

/// Each step counts as one arrival for each half that this block fetches, and for each consumer.
__device__ __forceinline__ void feed_operands(const Params& p, Shared& shared) {
  feed(p, shared, [&](const Part& part, int step, int at) {
    Shared::Stage& stage = shared.stages[at];
    PhaseBarrier& full = shared.full[at];
    const auto row = [&](int half) {
      return part.first_stacked_row + p.first_row(part.column, half);
    };
    if (!p.has_experts()) {
      p.weights.copy_to_pair(row(member(p)), step, stage.weights[member(p)], full);
    } else {
      for (int half = 0; half < 2; ++half)
        p.weights.copy<Reuse::likely>(row(half), step, stage.weights[half], full);
    }
#pragma unroll
    for (int consumer = 0; consumer < consumers; ++consumer) {
      const int token = part.token + consumer * consumer_tokens;
      if (token >= part.end) {
        full.arrive_in_block(member(p));
      } else {
        const TensorMap& x =
            p.has_experts() || token + consumer_tokens <= part.end ? p.x : p.last_x;
        x.copy<Reuse::likely>(token, step, stage.x[consumer], full);
      }
    }
  });
}

/// Each step counts as three arrivals.
__device__ __forceinline__ void feed_scales(const Params& p, Shared& shared) {
  const Weights& weights = p.gemm.weights;
  feed(p, shared, [&](const Part& part, int step, int at) {
    for (int half = 0; half < 2; ++half) {
      const int row =
          part.first_stacked_row + min(p.first_row(part.column, half), weights.outputs - 1);
      shared.weight_scales[at][half].fetch(weights, row, step, shared.full[at]);
    }
    if (part.token >= part.end) return shared.full[at].arrive_in_block(member(p));
    shared.token_scales[at].fetch(p.gemm.x, part.token, part.end - part.token, step,
                                  shared.full[at]);
  });
}

/// One warp's share of a consumer's walk through the ring.
template <DType Format, bool HasBlocks, bool Gated>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Params& p, Shared& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    const WarpWriter writer(p_.out, p_.epilogue, shared_.out[warp_]);
    for_each_part(p_, [&](const Part& part) {
      if (part.token + warp_ / group_warps * consumer_tokens >= part.end) return sit_out();
      Sums sums = {};
      const RowScales scales = has_row_scales ? fetch_row_scales(part) : RowScales{};
      HasBlocks ? multiply_blocks(sums) : multiply_rows(sums);
      if (part.token + warp_ * warp_tokens < part.end) write(writer, part, scales, sums);
    });
    writer.finish();
  }

 private:
  static constexpr bool has_row_scales = Format == DType::e4m3 && !HasBlocks;

  __device__ __forceinline__ void release(int stage) const {
    if (lane_index() < p_.members) shared_.free[stage].arrive_in_block(lane_index());
  }

  /// For a consumer that has no tokens in the tile.
  __device__ __forceinline__ void sit_out() {
    for (int step = 0; step < p_.steps; ++step, at_ = at_.next()) {
      shared_.full[at_.stage].wait(at_.lap);
      __syncwarp();  // or a slow lane might miss this lap
      release(at_.stage);
    }
  }

  /// Queues this step's products with the weights from `half` on.
  template <bool Add, int Columns>
  __device__ __forceinline__ void start_products(int half, float (&sums)[2][Columns]) const {
    const MatrixDescriptor<X> x(shared_.stages[at_.stage].x[warp_ / group_warps]);
    const MatrixDescriptor<TileOfWeights> weights(shared_.stages[at_.stage].weights[half]);
    start_step<Format, Add>(x, weights, sums);
  }

  /// For weights and tokens that have at most one scale each. Each step's products are queued
  /// before the previous step's are awaited.
  __device__ __forceinline__ void multiply_rows(Sums& sums) {
    int previous = 0;
    for (int step = 0; step < p_.steps; ++step, previous = at_.stage, at_ = at_.next()) {
      shared_.full[at_.stage].wait(at_.lap);
      start_products<true>(0, sums);
      await_products<1>(sums);
      if (step > 0) release(previous);
    }
    await_products<0>(sums);
    release(previous);
  }

  /// Registers have room for the unscaled sums of only half a tile. While one consumer scales them,
  /// the tensor cores work for the other.
  __device__ __forceinline__ void multiply_blocks(Sums& sums) {
    float part[2][held] = {};
    const int token = warp_ * warp_tokens + lane_index() / 4;
    for (int step = 0; step < p_.steps; ++step, at_ = at_.next()) {
      shared_.full[at_.stage].wait(at_.lap);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        start_products<false>(half, part);
        const float* token_scales = shared_.token_scales[at_.stage].values + token;
        const float weight_scale = shared_.weight_scales[at_.stage][half].of(step);
        const float scales[2] = {token_scales[0] * weight_scale, token_scales[8] * weight_scale};
        if (half == 1) finish_reading_scales();
        await_products<0>(part);
        if (half == 1) {
          __syncwarp();  // every lane has read its scales
          release(at_.stage);
        }
#pragma unroll
        for (int i = 0; i < 2 * held; ++i) {
          float& sum = sums[i % 2][half * held + i / 2];
          sum = fmaf(part[i % 2][i / 2], scales[i % 2], sum);
        }
      }
    }
  }

  __device__ __forceinline__ RowScales fetch_row_scales(const Part& part) const {
    const Weights& weights = p_.gemm.weights;
    const float* of_tokens = p_.gemm.x.scales;
    RowScales scales;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = part.token + warp_ * warp_tokens + 8 * r + lane_index() / 4;
      scales.tokens[r] = of_tokens == nullptr ? 1 : of_tokens[min(token, part.end - 1)];
    }
#pragma unroll
    for (int i = 0; i < RowScales::pairs; ++i) {
      const int column = 2 * (i * warp_size + lane_index());
      const int row = p_.first_row(part.column, 2 * i / RowScales::pairs) + column % half_columns;
      scales.rows[i] = __ldg(reinterpret_cast<const float2*>(
          weights.scales + part.first_stacked_row + min(row, weights.outputs - 2)));
    }
    return scales;
  }

  template <int Half>
  __device__ __forceinline__ void scale(const RowScales& scales, Sums& sums) const {
    if constexpr (has_row_scales) scales.apply<Half>(p_.gemm.weights.factor, sums);
  }

  /// With no branch between them, the gate's special functions run beside the scaling.
  template <Activation Kind>
  __device__ __forceinline__ void scale_and_gate(const RowScales& scales, Sums& sums) const {
    scale<0>(scales, sums);
    scale<1>(scales, sums);
    apply_gate<Kind>(sums);
  }

  __device__ __forceinline__ void write(const WarpWriter& writer, const Part& part,
                                        const RowScales& scales, Sums& sums) const {
    const int token = part.token + warp_ * warp_tokens;
    const int column = p_.first_row(part.column, 0);
    const DType dtype = p_.epilogue.out.elements.dtype;
    if constexpr (Gated) {
      p_.epilogue.activation == Activation::silu
          ? scale_and_gate<Activation::silu>(scales, sums)
          : scale_and_gate<Activation::gelu_tanh>(scales, sums);
      if (dtype == DType::e4m3) return writer.write_codes(token, column, sums);
    } else {
      scale<0>(scales, sums);
    }
    with_16_bit_type(dtype, [&](auto type) {
      writer.write<type.value, 0>(token, column, sums);
      if constexpr (!Gated) {
        scale<1>(scales, sums);  // while the first half leaves the buffer
        writer.write<type.value, 1>(token, column + half_columns, sums);
      }
    });
  }

  const Params& p_;
  Shared& shared_;
  int warp_;
  Place at_;
};

template <DType Format, bool HasBlocks, bool Gated>
__global__ void __launch_bounds__(threads<HasBlocks>, 1)
    tiled_gemm_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const auto sync_cluster = [] {
    __syncwarp();
    cooperative_groups::this_cluster().sync();
  };
  if (threadIdx.x < Shared::size) {
    shared.full[threadIdx.x].initialise((p.has_experts() ? 2 : 1) + consumers +
                                        (HasBlocks ? 3 : 0));
    shared.free[threadIdx.x].initialise(p.members * consumer_warps);
    publish_to_tensor_cores();
  }
  sync_cluster();                                      // both blocks' barriers exist
  if (p.gemm.groups.are_new) await_previous_kernel();  // before releasing: see `Groups`
  await_inputs();

  const int warp = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0);
  if (warp < consumer_warps) {
    if constexpr (HasBlocks) grow_registers<232>();
    Consumer<Format, HasBlocks, Gated>(p, shared, warp).run();
    sync_cluster();  // neither block arrives at the other's barriers any more
  } else {
    if constexpr (HasBlocks) shrink_registers<40>();
    if (warp == consumer_warps && lane_index() == 0) feed_operands(p, shared);
    if (HasBlocks && warp == consumer_warps + 1 && lane_index() == 0) feed_scales(p, shared);
    sync_cluster();
  }
}

template <bool Gated>
auto kernel_for(const Weights& weights) {
  const DType format = weights.elements.dtype;
  return weights.method == Method::block_scaled ? tiled_gemm_kernel<DType::e4m3, true, Gated>
         : format == DType::e4m3                ? tiled_gemm_kernel<DType::e4m3, false, Gated>
         : format == DType::bf16                ? tiled_gemm_kernel<DType::bf16, false, Gated>
                                                : tiled_gemm_kernel<DType::f16, false, Gated>;
}

}  // namespace

void multiply_tiled(const Gemm& gemm, const Tiles& tiles, const TiledEpilogue& epilogue,
                    cudaStream_t stream) {
  const TensorView& x = gemm.x.elements;
  const bool has_experts = gemm.groups.list != nullptr;
  const bool has_blocks = gemm.weights.method == Method::block_scaled;
  const auto tokens = static_cast<int>(x.shape[0]);
  const Params params{
      .x = {x, consumer_tokens},
      .last_x = {x, (tokens - 1) % consumer_tokens + 1},
      .weights = {gemm.weights.elements, half_columns},
      .out = {epilogue.out.elements, warp_tokens},
      .gemm = gemm,
      .tiles = tiles,
      .epilogue = epilogue,
      .members = has_experts ? 1 : pair,
      .steps = static_cast<int>(ceil_div(x.shape[1] * size_of(x.dtype), TensorMap::box_bytes))};
  const int blocks = has_experts
                         ? std::min(gemm.groups.max_count * tiles.columns, pair * tiles.pairs)
                         : pair * std::min(tiles.count(), tiles.pairs);
  const Launch launch{.grid = static_cast<unsigned>(blocks),
                      .block = has_blocks ? threads<true> : threads<false>,
                      .shared_bytes = has_blocks ? sizeof(Shared) : offsetof(Shared, weight_scales),
                      .cluster = params.members};
  launch_early(epilogue.kind == EpilogueKind::gate ? kernel_for<true>(gemm.weights)
                                                   : kernel_for<false>(gemm.weights),
               launch, stream, params);
}

}  // namespace octavo::ops::cuda::sm90
