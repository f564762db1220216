#pragma once

// FP8 to 16 bits, exactly, in registers.

#include "device/cuda/ptx.cuh"

namespace octavo::device::cuda {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
constexpr bool converts_fp8 = true;
#else
constexpr bool converts_fp8 = false;
#endif

/// The type that the products over a cache take.
__host__ __device__ constexpr DType math_type(DType format) {
  return format == DType::bf16 ? DType::bf16 : DType::f16;
}

/// Stored value = widened value × this. Kernels fold it into the cache's scales.
__host__ __device__ constexpr float widening_scale(DType format) {
  return format == DType::e4m3 && !converts_fp8 ? 256.0F : 1.0F;
}

/// Two e4m3 codes, in the high bytes of a word's halves, as FP16 numbers 256 times smaller.
__device__ __forceinline__ std::uint32_t shift_e4m3(std::uint32_t codes) {
  const auto numbers = bits_as<__half2>((codes & 0x80008000) | ((codes >> 1) & 0x3f803f80));
  // The NaN code has become 1.875, one step past the largest number. It alone overflows here, and
  // infinity × 0 is NaN.
  const __half2 probe = __hmul2(numbers, __float2half2_rn(36000.0F));
  return bits_as<std::uint32_t>(__hfma2(probe, __float2half2_rn(0.0F), numbers));
}

/// Which of a word's four bytes go together.
enum class Pairing : std::uint8_t {
  adjacent,   ///< (0, 1) and (2, 3)
  alternate,  ///< (0, 2) and (1, 3)
};

template <DType Format, Pairing Pairs>
__device__ __forceinline__ uint2 widen(std::uint32_t codes) {
  constexpr bool adjacent = Pairs == Pairing::adjacent;
  if constexpr (Format == DType::e4m3 && converts_fp8) {
    uint2 pairs;
    asm("{ .reg .b16 low, high;\n"
        "  mov.b32 {low, high}, %2;\n"
        "  cvt.rn.f16x2.e4m3x2 %0, low;\n"
        "  cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(adjacent ? codes : __byte_perm(codes, 0, 0x3120)));
    return pairs;
  } else if constexpr (Format == DType::e4m3) {
    return {shift_e4m3(adjacent ? __byte_perm(codes, 0, 0x1404) : codes << 8),
            shift_e4m3(adjacent ? __byte_perm(codes, 0, 0x3424) : codes)};
  } else {
    static_assert(Format == DType::e5m2, "e5m2 is the high byte of an FP16 number");
    return {__byte_perm(codes, 0, adjacent ? 0x1404 : 0x2404),
            __byte_perm(codes, 0, adjacent ? 0x3424 : 0x3414)};
  }
}

}  // namespace octavo::device::cuda
