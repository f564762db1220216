// The part of a long request's delta rule that needs no state, and so runs for all tiles at once:
// the convolution, the decays, and the two triangular matrices T and P. A block takes one tile of
// one key head, with the value heads that share it.

#include "core/integer.h"
#include "device/cuda/launch.h"
#include "ops/cuda/delta/requests.cuh"
#include "ops/cuda/delta/squares.cuh"
#include "ops/cuda/delta/token.cuh"

namespace octavo::ops::cuda::delta {
namespace {

constexpr int warps = 2 * tile_squares;  // one for each row of squares of QKᵀ and of KKᵀ
constexpr int warp_tokens = tile_tokens / warps;
static_assert(tile_tokens == warp_size, "a lane takes a token's gates, and a column of T and P");
static_assert(warp_tokens >= Tail::size, "only a request's first warp reads the block's tail");

/// Both are indexed by `q_part` or `k_part`.
struct Shared {
  Tile<head_dim> vectors[2];
  /// QKᵀ and KKᵀ. The padding spreads a square's rows over the banks.
  alignas(16) float products[2][tile_tokens][tile_tokens + 8];
};

/// A block's tile.
struct Place {
  int first_row;
  int count;           ///< of its tokens
  bool is_first;       ///< of its request in this step
  const float* block;  ///< before the step, or null for zeros
};

/// Convolves the warp's tokens of one head, and calls `take(token in the tile, result)` for each.
/// Beyond the tile's end the result is zeros.
template <DType Math, class Take>
__device__ __forceinline__ void convolve(const DeltaRule& args, const Place& place,
                                         Channels channels, Take take) {
  const int first = warp_index() * warp_tokens;
  const bool resumes = place.is_first && first == 0;
  const ChannelReader reader(args.qkvz, channels);
  const Convolution convolution = Convolution::of(args, channels);
  Tail tail;
  if (resumes) tail.load(args.shape, channels, place.block);

  // A token outside the request reads its nearest row instead, which spares the loads a branch.
  const int oldest = place.first_row + first - Tail::size;
  const int lowest = resumes ? place.first_row : oldest;
  const int highest = place.first_row + place.count - 1;
  const auto row_of = [&](int i) {
    return min(i < Tail::size ? max(oldest + i, lowest) : oldest + i, highest);
  };
  Quad inputs[Tail::size + warp_tokens];
  reader.read(Math, row_of, inputs);
#pragma unroll
  for (int i = 0; i < Tail::size; ++i) {
    if (!resumes) tail.inputs[i] = inputs[i];
  }
#pragma unroll
  for (int i = 0; i < warp_tokens; ++i) {
    const Quad output = convolution.advance(tail, inputs[Tail::size + i]);
    take(first + i, output * (first + i < place.count ? 1.0F : 0.0F));
  }
}

/// Stores the warp's tokens of one head, as head `index` of `heads` [any, tokens, head_dim].
/// Queries and keys also get length 1, and go to shared memory.
template <DType Math, bool IsValue>
__device__ __forceinline__ void prepare_head(const DeltaRule& args, const Place& place,
                                             Channels channels, std::uint16_t* heads, int index,
                                             Tile<head_dim>* tile) {
  const int lane = lane_index();
  auto* rows =
      reinterpret_cast<uint2*>(heads + (index * args.out.shape[0] + place.first_row) * head_dim) +
      lane;
  convolve<Math>(args, place, channels, [&](int token, const Quad& x) {
    const uint2 words = (IsValue ? x : with_length_one(x)).pack(Math);
    if (token < place.count) rows[token * warp_size] = words;
    if (!IsValue) static_cast<uint2*>(tile->unit(token, lane / 2))[lane % 2] = words;
  });
}

/// A block reads its heads one after another, so L2 fetches the keys and the values meanwhile.
__device__ __forceinline__ void prefetch_heads(const DeltaRule& args, const Place& place,
                                               int first_head) {
  const DeltaShape& shape = args.shape;
  if (args.qkvz.splits > 0 || lane_index() >= place.count) return;
  const auto* row = static_cast<const std::uint16_t*>(args.qkvz.elements.data) +
                    (place.first_row + lane_index()) * args.qkvz.elements.shape[1];
  const auto prefetch = [&](int first, int width) {
    constexpr int stride = 32;  // 64 bytes, which L2 fetches together
    for (int at = own_warp() * stride; at < width; at += warps * stride)
      prefetch_to_l2(row + first + at);
  };
  const int sharers = value_heads_per_key(shape);
  prefetch(shape.key_width() + first_head / sharers * shape.key_dim, shape.key_dim);
  prefetch(2 * shape.key_width() + first_head * shape.value_dim, sharers * shape.value_dim);
}

/// The warp's rows of QKᵀ or KKᵀ.
template <DType Math>
__device__ __forceinline__ void multiply_by_keys(Shared& shared) {
  const int part = warp_index() / tile_squares;
  const int above = warp_index() % tile_squares;
  Square sums[tile_squares] = {};
#pragma unroll
  for (int depth = 0; depth < head_squares; ++depth) {
    const Fragment left = shared.vectors[part].left(above, depth);
#pragma unroll
    for (int j = 0; j < tile_squares; ++j)
      sums[j].add_product<Math>(left, shared.vectors[k_part].right_transposed(j, depth));
  }
#pragma unroll
  for (int j = 0; j < tile_squares; ++j) {
#pragma unroll
    for (int i = 0; i < Square::size; ++i) {
      shared.products[part][above * square_side + Square::row(i)]
                     [j * square_side + Square::column(i)] = sums[j][i];
    }
  }
}

/// Of two neighbouring lanes, the even one gets both `firsts` and the odd one both `seconds`.
template <DType Math>
__device__ __forceinline__ std::uint32_t pair_with_neighbour(float firsts, float seconds) {
  const std::uint32_t own = pack_pair(Math, firsts, seconds);
  const std::uint32_t other = __shfl_xor_sync(all_lanes, own, 1);
  return __byte_perm(own, other, lane_index() % 2 == 0 ? 0x5410 : 0x3276);
}

/// One value head's decays, T and P, by one warp. Lane j finds column j of the inverse of
/// I + strengths × (KKᵀ below its diagonal), by forward substitution in float32.
template <DType Math>
__device__ __forceinline__ void solve(const DeltaRule& args, const Prepared& prepared,
                                      const Place& place, int head, const Shared& shared) {
  const int lane = lane_index();
  const std::int64_t first = head * args.out.shape[0] + place.first_row;
  const GateReader gates(args, head);
  const int row = place.first_row + min(lane, place.count - 1);
  const float strength = gates.strength(row);
  const float log_decay = running_sum(gates.log_decay(row) * (lane < place.count ? 1.0F : 0.0F));
  const float log_whole = __shfl_sync(all_lanes, log_decay, warp_size - 1);
  if (lane < place.count) {
    prepared.decays[first + lane] = {expf(log_decay), expf(log_whole - log_decay), expf(log_whole),
                                     0};
  }

  float inverse[tile_tokens];
#pragma unroll
  for (int i = 0; i < tile_tokens; ++i) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < i; ++j) sum = fmaf(shared.products[k_part][i][j], inverse[j], sum);
    inverse[i] = (i == lane ? 1.0F : 0.0F) - __shfl_sync(all_lanes, strength, i) * sum;
  }
  // A row of T and one of P make a word for each lane: even lanes store T's, and odd lanes P's.
  std::uint32_t* words = reinterpret_cast<std::uint32_t*>(prepared.triangles) + first * warp_size +
                         lane % 2 * (warp_size / 2) + lane / 2;
#pragma unroll
  for (int i = 0; i < tile_tokens; ++i) {
    const float log_between = __shfl_sync(all_lanes, log_decay, i) - log_decay;
    const float between = lane <= i ? fast_exp2(log_between * log2_e) : 0;
    const std::uint32_t pair = pair_with_neighbour<Math>(
        between * inverse[i] * strength, between * shared.products[q_part][i][lane]);
    if (i < place.count) words[i * warp_size] = pair;
  }
}

/// The grid is [key heads, the most tiles that the step can have].
template <DType Math>
__global__ void __launch_bounds__(warps* warp_size, 4)
    prepare_kernel(const __grid_constant__ DeltaRule args,
                   const __grid_constant__ Prepared prepared) {
  __shared__ Shared shared;
  const Task task = find_task(args, static_cast<int>(blockIdx.y),
                              [](int count) { return ceil_div(count, tile_tokens); });
  await_inputs_of(task);
  if (task.request < 0) return;
  const Chunk chunk = Chunk::of(args.requests, task.request);
  const int skipped = task.index * tile_tokens;
  const Place place{.first_row = chunk.first_row + skipped,
                    .count = min(chunk.count - skipped, tile_tokens),
                    .is_first = skipped == 0,
                    .block = chunk.before(args.blocks)};
  const auto key_head = static_cast<int>(blockIdx.x);
  const int first_head = key_head * value_heads_per_key(args.shape);
  const int end_head = first_head + value_heads_per_key(args.shape);
  prefetch_heads(args, place, first_head);

#pragma unroll 1
  for (int part = q_part; part <= k_part; ++part) {
    prepare_head<Math, false>(args, place, Channels::of(args.shape, part, first_head),
                              part == q_part ? prepared.queries : prepared.keys, key_head,
                              &shared.vectors[part]);
  }
  __syncthreads();  // the queries and keys are whole
  multiply_by_keys<Math>(shared);
#pragma unroll 1
  for (int head = first_head; head < end_head; ++head) {
    prepare_head<Math, true>(args, place, Channels::of(args.shape, v_part, head), prepared.values,
                             head, nullptr);
  }
  __syncthreads();  // and so are their products
#pragma unroll 1
  for (int head = first_head + warp_index(); head < end_head; head += warps)
    solve<Math>(args, prepared, place, head, shared);
}

}  // namespace

void prepare_tiles(const DeltaRule& args, const Prepared& prepared, cudaStream_t stream) {
  // Only a request's last tile can be partly filled.
  const auto tiles = static_cast<int>(args.out.shape[0] / tile_tokens) + most_long_requests(args);
  launch_early(
      args.out.dtype == DType::bf16 ? prepare_kernel<DType::bf16> : prepare_kernel<DType::f16>,
      {dim3(args.shape.key_heads, tiles), warps * warp_size}, stream, args, prepared);
}

}  // namespace octavo::ops::cuda::delta
