#pragma once

#include "device/cuda/sm90/ptx.cuh"
#include "ops/activations.h"
#include "ops/cuda/block.cuh"

namespace octavo::ops::cuda {

/// Four consecutive elements. A warp's quads are one group of columns.
struct Quad {
  static constexpr int size = group_columns / warp_size;
  float values[size];

  struct Rounded {
    std::uint32_t codes;
    float scale;
  };

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }

  __device__ __forceinline__ static Quad unpack(DType dtype, uint2 words) {
    const float2 low = unpack_pair(dtype, words.x);
    const float2 high = unpack_pair(dtype, words.y);
    return {{low.x, low.y, high.x, high.y}};
  }

  __device__ __forceinline__ uint2 pack(DType dtype) const {
    return {pack_pair(dtype, values[0], values[1]), pack_pair(dtype, values[2], values[3])};
  }

  /// For the whole warp: e4m3, with `Rounding::per_group`.
  __device__ __forceinline__ Rounded round_group() const {
    float peak = 0;
#pragma unroll
    for (const float value : values) peak = fmaxf(peak, fabsf(value));
    const float scale = scale_for_peak(peak_of_lanes(peak, all_lanes));
    const float inverse = 1 / scale;
    Quad scaled = *this;
#pragma unroll
    for (float& value : scaled.values) value *= inverse;
    return {pack_e4m3(scaled.values), scale};
  }
};

}  // namespace octavo::ops::cuda
