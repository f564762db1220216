#pragma once

// Vectors whose lanes each hold two 16-bit integers, which multiply at twice the rate of floats.

#include <cstdint>

#include "device/cpu/simd.h"

#if !OCTAVO_HAS_AVX2 && defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace octavo::simd {
OCTAVO_SIMD_BEGIN

using Pairs = std::int16_t __attribute__((vector_size(4 * lanes)));

/// Each lane of `sum`, plus the two products of that lane of `a` and `b`. It is exact.
inline Ints add_products(Pairs a, Pairs b, Ints sum) {
#if OCTAVO_HAS_BF16_DOT
  return reinterpret_cast<Ints>(_mm512_dpwssd_epi32(
      reinterpret_cast<__m512i>(sum), reinterpret_cast<__m512i>(a), reinterpret_cast<__m512i>(b)));
#elif OCTAVO_HAS_AVX512
  return sum + reinterpret_cast<Ints>(
                   _mm512_madd_epi16(reinterpret_cast<__m512i>(a), reinterpret_cast<__m512i>(b)));
#elif OCTAVO_HAS_AVX2
  return sum + reinterpret_cast<Ints>(
                   _mm256_madd_epi16(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b)));
#elif defined(__SSE2__)
  return sum + reinterpret_cast<Ints>(
                   _mm_madd_epi16(reinterpret_cast<__m128i>(a), reinterpret_cast<__m128i>(b)));
#else
  const auto x = reinterpret_cast<Ints>(a);
  const auto y = reinterpret_cast<Ints>(b);
  return sum + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
#endif
}

/// Twice the value of the e2m1 code in the low 4 bits of each integer.
inline Pairs double_e2m1(Pairs codes) {
#if OCTAVO_HAS_AVX512
  // A look-up reads five bits, so the table is there twice.
  constexpr Pairs table = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12,
                           0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return reinterpret_cast<Pairs>(
      _mm512_permutexvar_epi16(reinterpret_cast<__m512i>(codes), reinterpret_cast<__m512i>(table)));
#elif OCTAVO_HAS_AVX2
  const __m256i table = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
  const __m256i bytes = _mm256_shuffle_epi8(table, reinterpret_cast<__m256i>(codes & 15));
  return reinterpret_cast<Pairs>(bytes) << 8 >> 8;
#else
  // The steps between magnitudes double at the codes 4 and 6.
  const Pairs low = codes & 7;
  const Pairs magnitudes = low + ((low - 4) & (low > 4)) + (2 & (low == 7));
  const Pairs is_negative = (codes & 8) != 0;
  return (magnitudes ^ is_negative) - is_negative;
#endif
}

OCTAVO_SIMD_END
}  // namespace octavo::simd
