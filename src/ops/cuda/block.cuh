#pragma once

#include <cmath>
#include <cstdint>

#include "device/cuda/ptx.cuh"

namespace octavo::ops::cuda {

using namespace device::cuda;

/// Keeps the compiler from putting off the work that makes a value, or doing it anew.
template <class T>
__device__ __forceinline__ T* pinned(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

__device__ __forceinline__ int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// For words that another block reads while this kernel runs, with no order among them.
__device__ __forceinline__ void store_relaxed(std::uint32_t* target, std::uint32_t word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(target), "r"(word) : "memory");
}

__device__ __forceinline__ uint4 load_relaxed(const uint4* source) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(source)
               : "memory");
  return words;
}

/// Writes one element of a dense float32, BF16 or FP16 tensor.
__device__ __forceinline__ void store_element(const TensorView& out, std::int64_t index,
                                              float value) {
  if (out.dtype == DType::f32) {
    static_cast<float*>(out.data)[index] = value;
  } else {
    static_cast<std::uint16_t*>(out.data)[index] =
        static_cast<std::uint16_t>(pack_pair(out.dtype, value, 0));
  }
}

/// Has a grid's first block bring a vector of weights, if there is one, into L2.
__device__ __forceinline__ void prefetch_vector(const float* vector, std::int64_t size) {
  constexpr int line = 32;
  if (vector == nullptr || blockIdx.x != 0 || blockIdx.y != 0) return;
  for (unsigned i = threadIdx.x * line; i < size; i += blockDim.x * line)
    prefetch_to_l2(vector + i);
}

/// Floats as unsigned numbers in the same order. NaN counts as +inf, and -0 as 0.
__device__ __forceinline__ std::uint32_t order_key(float value) {
  const std::uint32_t bits = __float_as_uint(isnan(value) ? INFINITY : value + 0.0F);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
}

__device__ __forceinline__ float from_order_key(std::uint32_t key) {
  return __uint_as_float((key >> 31) != 0 ? key & 0x7fffffff : ~key);
}

struct Sum {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

/// Combines the values of each run of `lanes` lanes, a power of two, and gives all of them the
/// result.
template <class T, class Combine>
__device__ __forceinline__ T reduce_lanes(T value, Combine combine, int lanes = warp_size) {
  for (int bit = 1; bit < lanes; bit *= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, bit));
  }
  return value;
}

/// The same for a block of whole warps, in a fixed order. 0 must be neutral for `combine`.
template <class T, class Combine>
__device__ __forceinline__ T reduce_block(T value, Combine combine) {
  __shared__ T warps[warp_size];
  const unsigned lane = threadIdx.x % warp_size;
  value = reduce_lanes(value, combine);
  __syncthreads();  // the previous reduction has been read
  if (lane == 0) warps[threadIdx.x / warp_size] = value;
  __syncthreads();  // every warp's part is written
  return reduce_lanes(lane < blockDim.x / warp_size ? warps[lane] : T{0}, combine);
}

/// The largest of the magnitudes that the lanes in `mask` give.
__device__ __forceinline__ float peak_of_lanes(float peak, unsigned mask) {
  // Floats of one sign are ordered as their bits are.
  return __uint_as_float(__reduce_max_sync(mask, __float_as_uint(peak)));
}

/// octet / scale, as e4m3.
__device__ __forceinline__ uint2 codes_of(Octet octet, float scale) {
  const float inverse = 1 / scale;
#pragma unroll
  for (float& value : octet.values) value *= inverse;
  uint2 codes;
  octet.store_e4m3(&codes, 0);
  return codes;
}

}  // namespace octavo::ops::cuda
