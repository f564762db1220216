// Scales, bias, head norm, rotation, mixing and the cache write, in one pass over the QKV GEMM.

#include <bit>

#include "core/check.h"
#include "core/codec.h"
#include "device/cuda/cache_write.cuh"
#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "ops/cuda/kernels.h"
#include "ops/cuda/pending.cuh"
#include "ops/cuda/row_io.cuh"

namespace octavo::ops::cuda {
namespace {

constexpr int threads = 128;
/// About as many blocks as a GPU runs at once.
constexpr int tokens_ahead = 1024;
/// About one for each multiprocessor.
constexpr unsigned most_few_blocks = 128;

struct RopeParams {
  Result qkv;
  // Threads take a row's heads in this order: queries, gates, keys and values.
  int first_gate;
  int first_key;
  int first_value;
  int heads;
  int skipped_columns;     ///< before the keys: gates that already have their values
  Divisor lanes_per_head;  ///< head_dim / 16, rounded up to a power of two
  const float* q_norm;
  const float* k_norm;
  const float* mean_squares;
  float inverse_head_dim;
  float norm_epsilon;
  const float* rotations;
  Divisor pair_distance;
  const float* query_scales;
  bool mixes_keys;
  bool norms_values;
  const std::int32_t* positions;
  const std::int64_t* slots;
  Pages cache;
  float largest;  ///< of the cache's format
  unsigned long long* saturated;
};

/// Eight channels of a head, and the eight that they turn with. Which products
/// are fused with a sum is spelt out, so that both versions of the kernel give the same bits.
struct Partners {
  Octet low;
  Octet high;

  __device__ __forceinline__ static Partners load(const void* data, DType dtype, std::int64_t index,
                                                  int half) {
    return {Octet::load(data, dtype, index), Octet::load(data, dtype, index + half)};
  }

  __device__ __forceinline__ static Partners read(const RowReader& row, int column, int half) {
    uint4 low = {};
    uint4 high = {};
    if (const uint4* words = row.words()) {
      low = words[column / Octet::size];
      high = words[(column + half) / Octet::size];
    }
    return {row.finish(low, column), row.finish(high, column + half)};
  }

  template <class Combine>
  __device__ __forceinline__ void combine(const Partners& other, Combine function) {
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) {
      low[i] = function(low[i], other.low[i]);
      high[i] = function(high[i], other.high[i]);
    }
  }

  __device__ __forceinline__ void scale(float factor) {
    combine(*this, [factor](float value, float) { return __fmul_rn(value, factor); });
  }

  __device__ __forceinline__ float squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) sum += fmaf(low[i], low[i], __fmul_rn(high[i], high[i]));
    return sum;
  }

  __device__ __forceinline__ int count_above(float limit) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < Octet::size; ++i)
      count += (fabsf(low[i]) > limit) + (fabsf(high[i]) > limit);
    return count;
  }

  __device__ __forceinline__ void rotate(const Octet& cosines, const Octet& sines) {
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) {
      const float turned = fmaf(low[i], cosines[i], -__fmul_rn(high[i], sines[i]));
      high[i] = fmaf(high[i], cosines[i], __fmul_rn(low[i], sines[i]));
      low[i] = turned;
    }
  }

  /// The lanes of a head's run of `run` channels take part together. `lanes` has them all.
  __device__ __forceinline__ void mix(int run, unsigned lanes) {
    mix_within(low, run, lanes);
    mix_within(high, run, lanes);
    const float factor = rsqrtf(static_cast<float>(2 * run));
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) {
      const float sum = low[i] + high[i];
      high[i] = (low[i] - high[i]) * factor;
      low[i] = sum * factor;
    }
  }

  __device__ __forceinline__ static void mix_within(Octet& x, int run, unsigned lanes) {
#pragma unroll
    for (int distance = 1; distance < Octet::size; distance *= 2) {
      const Octet old = x;
#pragma unroll
      for (int i = 0; i < Octet::size; ++i) {
        x[i] = old[i ^ distance] + (i & distance ? -old[i] : old[i]);
      }
    }
    for (int distance = 1; distance < run / Octet::size; distance *= 2) {
      const float sign = threadIdx.x & distance ? -1.0F : 1.0F;
#pragma unroll
      for (float& value : x.values) value = sign * value + __shfl_xor_sync(lanes, value, distance);
    }
  }
};

__device__ __forceinline__ void append(const RopeParams& p, const HeadWriter& writer, Half target,
                                       int channel, const Partners& x) {
  writer.write(channel, x.low);
  writer.write(channel + p.pair_distance.value(), x.high);
  if (p.saturated == nullptr || !writer.is_in_pool()) return;
  const int count = x.count_above(p.largest * writer.scale());
  if (count > 0) atomicAdd(p.saturated + static_cast<int>(target), count);
}

/// Where a thread's `Partners` lie in its token's row of Q, gates, K and V.
struct HeadPlace {
  __device__ __forceinline__ explicit HeadPlace(const RopeParams& p) {
    const auto thread = static_cast<int>(blockIdx.y * threads + threadIdx.x);
    const int index = p.lanes_per_head.quotient(thread);
    pair = p.lanes_per_head.remainder(thread) * Octet::size;
    channel = pair + p.pair_distance.quotient(pair) * p.pair_distance.value();
    column = index * p.cache.head_dim + channel + (index < p.first_key ? 0 : p.skipped_columns);
    exists = index < p.heads && pair < p.cache.head_dim / 2;
    is_query = index < p.first_gate;
    is_cached = exists && index >= p.first_key;
    turns = exists && (is_query || is_cached) && index < p.first_value;
    head = index - (is_query ? 0 : turns ? p.first_key : p.first_value);
  }

  __device__ __forceinline__ Half half() const { return turns ? Half::k : Half::v; }

  int pair;  ///< the first of its eight
  int channel;
  int column;
  int head;  ///< among those of its kind, unless it is a gate
  bool exists;
  bool is_query;
  bool is_cached;  ///< it is a key or a value
  bool turns;      ///< it is a query or a key
};

/// Zeros if the head has no norm.
__device__ __forceinline__ Partners load_gains(const RopeParams& p, const HeadPlace& at) {
  if (!at.turns || p.q_norm == nullptr) return {};
  const int first = p.mean_squares == nullptr ? 0 : at.head * p.cache.head_dim;
  return Partners::load(at.is_query ? p.q_norm : p.k_norm, DType::f32, first + at.channel,
                        p.pair_distance.value());
}

/// `squares` is the sum over the head.
__device__ __forceinline__ float mean_of_head(const RopeParams& p, float squares) {
  return __fmul_rn(squares, p.inverse_head_dim);
}

__device__ __forceinline__ void normalize(const RopeParams& p, bool is_key, float squares,
                                          const Partners& gains, Partners& x) {
  const float mean_square =
      p.mean_squares == nullptr
          ? mean_of_head(p, squares)
          : p.mean_squares[std::int64_t{blockIdx.x} * mean_square_columns + is_key];
  const float factor = rsqrtf(mean_square + p.norm_epsilon);
  x.combine(gains, [&](float value, float gain) { return value * factor * gain; });
}

/// A block's loads depend on one another, so memory would idle for most of its life. It therefore
/// has L2 fetch the same heads of a token that a later block will take.
__device__ __forceinline__ void prefetch_later_token(const TensorView& qkv, std::int64_t column) {
  const std::int64_t token = blockIdx.x + tokens_ahead;
  if (token >= qkv.shape[0]) return;
  prefetch_to_l2(static_cast<std::uint16_t*>(qkv.data) + token * qkv.shape[1] + column);
}

/// Waits for the previous kernel, and reads the thread's values. For `Few` tokens, it spends
/// registers on all that can be done before the wait.
template <DType Type, bool Few>
__device__ __forceinline__ Partners await_head(const RopeParams& p, const HeadPlace& at) {
  const int half = p.pair_distance.value();
  if constexpr (Few) {
    const PendingResult<Type> low(p.qkv, {blockIdx.x, at.column, at.exists});
    const PendingResult<Type> high(p.qkv, {blockIdx.x, at.column + half, at.exists});
    const Partners bias = at.exists && p.qkv.bias != nullptr
                              ? Partners::load(p.qkv.bias, DType::f32, at.column, half)
                              : Partners{};
    await_inputs();
    return {sum_of(low.load(), bias.low), sum_of(high.load(), bias.high)};
  } else {
    if (at.exists) prefetch_later_token(p.qkv.elements, at.column - at.channel + 2 * at.pair);
    prefetch_vector(p.qkv.column_scales, p.qkv.elements.shape[1]);
    await_inputs();
    return at.exists ? Partners::read(RowReader(p.qkv), at.column, half) : Partners{};
  }
}

/// A block for each token (x) and run of heads (y), a thread for each `Partners`.
template <DType Type, bool Few>
__global__ void __launch_bounds__(threads, Few ? 2 : 8)
    rope_append_kernel(const __grid_constant__ RopeParams p) {
  const HeadPlace at(p);
  const int half = p.cache.head_dim / 2;
  const std::int64_t position = p.positions[blockIdx.x];
  const Partners turn = Partners::load(p.rotations, DType::f32,
                                       2 * half * position + (at.exists ? at.pair : 0), half);
  const std::int64_t slot = at.is_cached ? p.slots[blockIdx.x] : -1;
  const auto make_writer = [&] {
    return HeadWriter(p.cache, at.half(), slot, at.is_cached ? at.head : 0);
  };
  const HeadWriter early_writer = make_writer();
  const Partners early_gains = Few ? load_gains(p, at) : Partners{};

  Partners x = await_head<Type, Few>(p, at);
  const bool has_norms = p.q_norm != nullptr || p.norms_values;
  const float squares = has_norms ? reduce_lanes(x.squares(), Sum{}, p.lanes_per_head.value()) : 0;
  if (p.norms_values && at.is_cached && !at.turns)
    x.scale(rsqrtf(mean_of_head(p, squares) + p.norm_epsilon));
  const unsigned turning = __ballot_sync(all_lanes, at.turns);
  if (at.turns) {
    if (p.q_norm != nullptr)
      normalize(p, !at.is_query, squares, Few ? early_gains : load_gains(p, at), x);
    x.rotate(turn.low, turn.high);
    if (p.query_scales != nullptr && at.is_query) x.scale(p.query_scales[position]);
    if (p.mixes_keys) x.mix(half & -half, turning);
  }

  if (at.is_cached) {
    append(p, Few ? early_writer : make_writer(), at.half(), at.channel, x);
  } else if (at.exists) {
    const std::int64_t index = blockIdx.x * p.qkv.elements.shape[1] + at.column;
    x.low.store(p.qkv.elements.data, Type, index);
    x.high.store(p.qkv.elements.data, Type, index + p.pair_distance.value());
  }
}

}  // namespace

void rope_append(const RopeAppend& args, cudaStream_t stream) {
  const Pages cache = Pages::of("ops.rope", args.cache);
  const int skipped_columns = args.qkv.is_settled() ? args.gate_width : 0;
  const int heads = static_cast<int>(args.qkv.elements.shape[1] - skipped_columns) / cache.head_dim;
  const int kv_heads = args.is_query_only ? 0 : cache.kv_heads;
  const int first_key = heads - 2 * kv_heads;
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(cache.head_dim / 16)));
  require(lanes <= warp_size, "ops.rope: head_dim is ", cache.head_dim,
          ", but a GPU takes at most ", 16 * warp_size, "; use the CPU");
  const RopeParams params{
      .qkv = args.qkv,
      .first_gate = first_key - (args.gate_width - skipped_columns) / cache.head_dim,
      .first_key = first_key,
      .first_value = first_key + kv_heads,
      .heads = heads,
      .skipped_columns = skipped_columns,
      .lanes_per_head = Divisor(lanes),
      .q_norm = args.q_norm.as<float>(),
      .k_norm = args.k_norm.as<float>(),
      .mean_squares = args.mean_squares.as<float>(),
      .inverse_head_dim = 1.0F / static_cast<float>(cache.head_dim),
      .norm_epsilon = args.norm_epsilon,
      .rotations = args.rotations.as<float>(),
      .pair_distance = Divisor(args.pair_distance > 0 ? args.pair_distance : cache.head_dim / 2),
      .query_scales = args.query_scales.as<float>(),
      .mixes_keys = args.mixes_keys,
      .norms_values = args.norms_values,
      .positions = args.positions.as<std::int32_t>(),
      .slots = args.slots.as<std::int64_t>(),
      .cache = cache,
      .largest = largest_finite(cache.dtype),
      .saturated = args.saturated.as<unsigned long long>()};
  const dim3 grid(static_cast<unsigned>(args.qkv.elements.shape[0]),
                  ceil_div(heads * lanes, threads));
  const bool is_bf16 = args.qkv.elements.dtype == DType::bf16;
  const auto few =
      is_bf16 ? rope_append_kernel<DType::bf16, true> : rope_append_kernel<DType::f16, true>;
  const auto many =
      is_bf16 ? rope_append_kernel<DType::bf16, false> : rope_append_kernel<DType::f16, false>;
  launch_early(grid.x * grid.y <= most_few_blocks ? few : many, {grid, threads}, stream, params);
}

}  // namespace octavo::ops::cuda
