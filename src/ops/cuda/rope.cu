// Scales, bias, head norm, rotation, mixing and the cache write, in one pass over the QKV GEMM.

#include <bit>

#include "core/codec.h"
#include "device/cuda/cache_write.cuh"
#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "ops/cuda/kernels.h"
#include "ops/cuda/row_io.cuh"

namespace octavo::ops::cuda {
namespace {

constexpr int threads = 128;
/// About as many blocks as a GPU runs at once.
constexpr int tokens_ahead = 1024;

struct RopeParams {
  Result qkv;
  int query_heads;
  Divisor lanes_per_head;  ///< head_dim / 16, rounded up to a power of two
  const float* q_norm;
  const float* k_norm;
  const float* mean_squares;
  float norm_epsilon;
  const float* rotations;
  const float* query_scales;
  bool mixes_keys;
  const std::int32_t* positions;
  const std::int64_t* slots;
  Pages cache;
  float largest;  ///< of the cache's format
  unsigned long long* saturated;
};

/// Eight channels from the first half of a head, and the eight that they turn with.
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

  __device__ __forceinline__ float squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) sum += low[i] * low[i] + high[i] * high[i];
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
      const float turned = low[i] * cosines[i] - high[i] * sines[i];
      high[i] = high[i] * cosines[i] + low[i] * sines[i];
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

__device__ __forceinline__ void append(const RopeParams& p, Half target, std::int64_t slot,
                                       int kv_head, int channel, const Partners& x) {
  const HeadWriter writer(p.cache, target, slot, kv_head);
  writer.write(channel, x.low);
  writer.write(channel + p.cache.head_dim / 2, x.high);
  if (p.saturated == nullptr || !writer.is_in_pool()) return;
  const int count = x.count_above(p.largest * writer.scale());
  if (count > 0) atomicAdd(p.saturated + static_cast<int>(target), count);
}

/// `squares` is the sum over the head.
__device__ __forceinline__ void normalize(const RopeParams& p, int head, int channel, float squares,
                                          Partners& x) {
  const int head_dim = p.cache.head_dim;
  const bool is_key = head >= p.query_heads;
  const float* gains = is_key ? p.k_norm : p.q_norm;
  float mean_square = squares / static_cast<float>(head_dim);
  if (p.mean_squares != nullptr) {
    mean_square = p.mean_squares[std::int64_t{blockIdx.x} * mean_square_columns + is_key];
    gains += (is_key ? head - p.query_heads : head) * head_dim;
  }
  const float factor = rsqrtf(mean_square + p.norm_epsilon);
  x.combine(Partners::load(gains, DType::f32, channel, head_dim / 2),
            [&](float value, float gain) { return value * factor * gain; });
}

/// A block's loads depend on one another, so memory would idle for most of its life. It therefore
/// has L2 fetch the same heads of a token that a later block will take.
__device__ __forceinline__ void prefetch_later_token(const TensorView& qkv, std::int64_t column) {
  const std::int64_t token = blockIdx.x + tokens_ahead;
  if (token >= qkv.shape[0]) return;
  prefetch_to_l2(static_cast<std::uint16_t*>(qkv.data) + token * qkv.shape[1] + column);
}

/// A block for each token (x) and run of heads (y), a thread for each `Partners`.
__global__ void __launch_bounds__(threads, 8)
    rope_append_kernel(const __grid_constant__ RopeParams p) {
  const TensorView& qkv = p.qkv.elements;
  const int head_dim = p.cache.head_dim;
  const int half = head_dim / 2;
  const int first_value_head = p.query_heads + p.cache.kv_heads;
  const int heads = first_value_head + p.cache.kv_heads;
  const std::int64_t token = blockIdx.x;
  const auto thread = static_cast<int>(blockIdx.y * threads + threadIdx.x);
  const int head = p.lanes_per_head.quotient(thread);
  const int channel = p.lanes_per_head.remainder(thread) * Octet::size;
  const int column = head * head_dim + channel;
  const std::int64_t index = token * heads * head_dim + column;
  const bool exists = head < heads && channel < half;

  if (exists) prefetch_later_token(qkv, column + channel);
  const std::int64_t slot = p.slots[token];
  const std::int64_t angles = std::int64_t{p.positions[token]} * head_dim + (exists ? channel : 0);
  const Partners turn = Partners::load(p.rotations, DType::f32, angles, half);
  prefetch_vector(p.qkv.column_scales, qkv.shape[1]);
  prefetch_vector(p.q_norm, head_dim);
  prefetch_vector(p.k_norm, head_dim);
  await_inputs();
  Partners x = exists ? Partners::read(RowReader(p.qkv), column, half) : Partners{};
  const float squares =
      p.q_norm == nullptr ? 0 : reduce_lanes(x.squares(), Sum{}, p.lanes_per_head.value());
  const unsigned turning = __ballot_sync(all_lanes, exists && head < first_value_head);
  if (!exists) return;

  if (head < first_value_head) {
    if (p.q_norm != nullptr) normalize(p, head, channel, squares, x);
    x.rotate(turn.low, turn.high);
    if (p.query_scales != nullptr && head < p.query_heads) {
      const float scale = p.query_scales[p.positions[token]];
      x.combine(x, [&](float value, float) { return value * scale; });
    }
    if (p.mixes_keys) x.mix(half & -half, turning);
  }

  if (head < p.query_heads) {
    x.low.store(qkv.data, qkv.dtype, index);
    x.high.store(qkv.data, qkv.dtype, index + half);
  } else {
    const Half target = head < first_value_head ? Half::k : Half::v;
    const int kv_head = head - (target == Half::k ? p.query_heads : first_value_head);
    append(p, target, slot, kv_head, channel, x);
  }
}

const float* optional_floats(const TensorView& view) { return view ? view.as<float>() : nullptr; }

}  // namespace

void rope_append(const RopeAppend& args, cudaStream_t stream) {
  const Pages cache = Pages::of("ops.rope", args.cache);
  const int heads = static_cast<int>(args.qkv.elements.shape[1] / cache.head_dim);
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(cache.head_dim / 16)));
  const RopeParams params{.qkv = args.qkv,
                          .query_heads = heads - 2 * cache.kv_heads,
                          .lanes_per_head = Divisor(lanes),
                          .q_norm = optional_floats(args.q_norm),
                          .k_norm = optional_floats(args.k_norm),
                          .mean_squares = optional_floats(args.mean_squares),
                          .norm_epsilon = args.norm_epsilon,
                          .rotations = args.rotations.as<float>(),
                          .query_scales = optional_floats(args.query_scales),
                          .mixes_keys = args.mixes_keys,
                          .positions = args.positions.as<std::int32_t>(),
                          .slots = args.slots.as<std::int64_t>(),
                          .cache = cache,
                          .largest = largest_finite(cache.dtype),
                          .saturated = args.saturated.as<unsigned long long>()};
  const dim3 grid(static_cast<unsigned>(args.qkv.elements.shape[0]),
                  ceil_div(heads * lanes, threads));
  launch_early(rope_append_kernel, {grid, threads}, stream, params);
}

}  // namespace octavo::ops::cuda
