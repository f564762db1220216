#pragma once

// From FP16 products to e4m3 weights, two at a time, with no exponential and no conversion.
//
// The code of 2^(8 - d) is close to 120 - 8 d - 2 f (1 - f), where f is the fraction of d. An FP16
// number in [16, 32) shows that fraction in its lowest six bits, and one in [128, 256) counts
// eighths in its lowest byte. The weights' RMS error is 2.73%; rounding exact powers gives 2.65%.

#include "attention/cuda/ptx.cuh"

namespace octavo::attention::cuda::sm90 {

/// Log2 of the weight of a step's largest product.
constexpr float fp8_peak = 8;

/// The lowest byte of each half is 195 less the code for d = `gap` × `scale`, and d ≥ 15 weighs 0.
__device__ __forceinline__ __half2 draft_codes(__half2 gap, __half2 scale) {
  const __half2 d = __hmin2(__hfma2(gap, scale, __float2half2_rn(16)), __float2half2_rn(31));
  constexpr std::uint32_t fraction = 0x003f003f;
  constexpr std::uint32_t offset = 0x4b404b40;  // 14.5, whose last place is 1/128
  const auto rising = bits_as<__half2>((bits_as<std::uint32_t>(d) & fraction) | offset);
  const auto falling = bits_as<__half2>((~bits_as<std::uint32_t>(d) & fraction) | offset);
  return __hfma2(rising, falling, d);  // 233.4 + d + f (1 - f) / 4
}

/// The four codes of two drafted pairs, the first in the lowest byte.
__device__ __forceinline__ std::uint32_t pack_codes(__half2 low, __half2 high) {
  return 0xc3c3c3c3 -
         __byte_perm(bits_as<std::uint32_t>(low), bits_as<std::uint32_t>(high), 0x6420);
}

/// The largest product of each of a thread's two rows, over the four lanes that share them.
template <int Pairs>
__device__ __forceinline__ __half2 peaks_of(const __half2 (&products)[2][Pairs]) {
  __half2 own[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    __half2 even = products[r][0];
    __half2 odd = products[r][1];
#pragma unroll
    for (int p = 2; p < Pairs; p += 2) {
      even = __hmax2(even, products[r][p]);
      odd = __hmax2(odd, products[r][p + 1]);
    }
    own[r] = __hmax2(even, odd);
  }
  const __half2 peaks = __hmax2(__lows2half2(own[0], own[1]), __highs2half2(own[0], own[1]));
  // Three shuffles side by side take less time than two in a row.
  const auto other = [&](int bits) { return __shfl_xor_sync(all_lanes, peaks, bits); };
  const __half2 lowest = __float2half2_rn(-0x1p15F);  // finite, so that a masked product weighs 0
  return __hmax2(__hmax2(__hmax2(peaks, lowest), other(1)), __hmax2(other(2), other(3)));
}

/// Turns products, under 2^15 in size, into drafted codes. FP8's range is too short for the bases
/// of `softmax`, so these keys get their own, which are returned for `add_apart`.
template <int Pairs, class Rows>
__device__ __forceinline__ typename Rows::Bases weigh_apart(__half2 (&products)[2][Pairs],
                                                            const Rows& softmax) {
  const __half2 peaks = peaks_of(products);
  typename Rows::Bases bases;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const __half2 peak = r == 0 ? __low2half2(peaks) : __high2half2(peaks);
    const __half2 scale = __float2half2_rn(fminf(fmaxf(softmax.scales[r], 0x1p-24F), 65504));
#pragma unroll
    for (__half2& pair : products[r]) pair = draft_codes(__hsub2_rn(peak, pair), scale);
    bases.of[r] = fmaxf(fmaf(__low2float(peak), softmax.scales[r], -fp8_peak), Rows::lowest_base);
  }
  return bases;
}

}  // namespace octavo::attention::cuda::sm90
