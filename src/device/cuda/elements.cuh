#pragma once

// Runs of eight elements between memory, in a format known at run time, and float registers.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "octavo/tensor.h"

namespace octavo::device::cuda {

constexpr int warp_size = 32;
constexpr unsigned all_lanes = 0xffffffff;

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

/// Calls `function` with BF16 or FP16 as a constant, so that the choice is made once, outside it.
template <class Function>
__device__ __forceinline__ void with_16_bit_type(DType dtype, Function function) {
  if (dtype == DType::bf16) {
    function(std::integral_constant<DType, DType::bf16>{});
  } else {
    function(std::integral_constant<DType, DType::f16>{});
  }
}

/// Two BF16 or FP16 numbers in a word, `low` first in memory.
__device__ __forceinline__ std::uint32_t pack_pair(DType dtype, float low, float high) {
  return dtype == DType::bf16 ? bits_as<std::uint32_t>(__floats2bfloat162_rn(low, high))
                              : bits_as<std::uint32_t>(__floats2half2_rn(low, high));
}

__device__ __forceinline__ float2 unpack_pair(DType dtype, std::uint32_t word) {
  return dtype == DType::bf16
             ? make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000))
             : __half22float2(bits_as<__half2>(word));
}

/// Eight consecutive elements, whose address is a multiple of their size in bytes, or of 16.
struct Octet {
  static constexpr int size = 8;
  float values[size];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }

  __device__ __forceinline__ static Octet unpack(DType dtype, uint4 words) {
    const float2 a = unpack_pair(dtype, words.x), b = unpack_pair(dtype, words.y);
    const float2 c = unpack_pair(dtype, words.z), d = unpack_pair(dtype, words.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  __device__ __forceinline__ uint4 pack(DType dtype) const {
    return {pack_pair(dtype, values[0], values[1]), pack_pair(dtype, values[2], values[3]),
            pack_pair(dtype, values[4], values[5]), pack_pair(dtype, values[6], values[7])};
  }

  /// Reads float32, BF16 or FP16 elements from `index` on.
  __device__ __forceinline__ static Octet load(const void* data, DType dtype, std::int64_t index) {
    if (dtype != DType::f32) return unpack(dtype, static_cast<const uint4*>(data)[index / size]);
    const float4* quads = static_cast<const float4*>(data) + index / 4;
    const float4 a = quads[0], b = quads[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  /// Writes BF16 or FP16 elements from `index` on.
  __device__ __forceinline__ void store(void* data, DType dtype, std::int64_t index) const {
    static_cast<uint4*>(data)[index / size] = pack(dtype);
  }

  /// Rounds to nearest even, saturates, and keeps NaN.
  __device__ __forceinline__ void store_e4m3(void* data, std::int64_t index) const {
    const auto pair = [&](int i) -> std::uint32_t {
      return __nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE, __NV_E4M3);
    };
    static_cast<uint2*>(data)[index / size] = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }

  /// The largest magnitude, leaving out NaN.
  __device__ __forceinline__ float peak() const {
    float largest = 0;
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
    return largest;
  }
};

}  // namespace octavo::device::cuda
