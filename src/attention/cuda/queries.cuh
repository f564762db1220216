#pragma once

#include <cfloat>

#include "attention/cuda/layout.h"
#include "attention/cuda/task.cuh"
#include "attention/cuda/widen.cuh"

namespace octavo::attention::cuda {

/// Scales a row, spread over `Lanes` lanes, by the power of two that puts its largest element in
/// [2^Top, 2^(Top + 1)). Returns the inverse.
template <int Top, int Lanes>
__device__ __forceinline__ float normalise_row(Octet& octet) {
  float largest = 0;
#pragma unroll
  for (const float value : octet.values) largest = fmaxf(largest, fabsf(value));
#pragma unroll
  for (int bit = 1; bit < Lanes; bit *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(all_lanes, largest, bit));
  }
  const int exponent = max((__float_as_int(largest) >> 23) - Top, 1);  // biased, of the inverse
#pragma unroll
  for (float& value : octet.values) value *= __int_as_float((254 - exponent) << 23);
  return __int_as_float(exponent << 23);
}

/// Reads a task's queries with a whole warpgroup; rows and channels that do not exist are zeros.
/// `store(row, index, octet)` puts a row's `index`-th octet away, and returns the factor that the
/// row's products then lack. `scales[row]` will take those products to scores in base 2.
template <int HeadDim, int Rows, class Store>
__device__ __forceinline__ void read_queries(const Task& task, float (&scales)[Rows], Store store) {
  constexpr int octets = HeadDim / Octet::size;
  constexpr int rows_per_pass = group_threads / octets;
  constexpr int passes = Rows / rows_per_pass;
  static_assert(Rows % rows_per_pass == 0);
  const Params& params = task.params;
  const int index = thread_index() % octets;
  const int first_row = thread_index() / octets;

  uint4 words[passes] = {};
#pragma unroll
  for (int pass = 0; pass < passes; ++pass) {
    const Task::Place place = task.place(first_row + pass * rows_per_pass);
    if (place.exists && index * Octet::size < params.cache.head_dim) {
      words[pass] = reinterpret_cast<const uint4*>(task.query(place))[index];
    }
  }

  const float scale = params.softmax_scale * params.cache.k_scale.at(task.kv_head) * 1.4426950409F;
#pragma unroll
  for (int pass = 0; pass < passes; ++pass) {
    const int row = first_row + pass * rows_per_pass;
    const float factor = store(row, index, Octet::unpack(params.dtype, words[pass]));
    if (index == 0) scales[row] = fmaxf(scale * factor, FLT_MIN);  // -inf × 0 would be NaN
  }
}

/// A task's queries in shared memory, in the 16-bit type of the products over a cache of `Format`.
template <DType Format, int HeadDim, int Rows>
struct QueryTile {
  using Layout = TileLayout<Rows, 2 * HeadDim>;

  alignas(128) std::byte rows[Layout::bytes];
  float scales[Rows];

  __device__ __forceinline__ void load(const Task& task) {
    read_queries<HeadDim>(task, scales, [&](int row, int unit, Octet octet) {
      float factor = widening_scale(Format);
      // Just under FP16's largest exponent, BF16 becomes FP16 exactly.
      if constexpr (Format != DType::bf16) factor *= normalise_row<14, Layout::units>(octet);
      store(row, unit, octet.pack(math_type(Format)));
      return factor;
    });
  }

 private:
  /// Widening gives a lane four consecutive channels of K, where a product expects two from each
  /// half of 16. The order of a sum's terms is free, so Q's channels are permuted to match.
  __device__ __forceinline__ void store(int row, int unit, uint4 words) {
    if constexpr (size_of(Format) == 2) {
      *reinterpret_cast<uint4*>(rows + Layout::offset(row, unit)) = words;
    } else {
      std::byte* side = rows + unit % 2 * sizeof(uint2);
      *reinterpret_cast<uint2*>(side + Layout::offset(row, unit & ~1)) = {words.x, words.z};
      *reinterpret_cast<uint2*>(side + Layout::offset(row, unit | 1)) = {words.y, words.w};
    }
  }
};

}  // namespace octavo::attention::cuda
