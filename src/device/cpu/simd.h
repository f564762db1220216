#pragma once

// A thin vector type. The compiler's vector extension supplies operators, comparisons and `?:`;
// this header adds the rest. Every lane is computed alike, so no result depends on its lane.

#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <utility>

#include "device/cpu/simd_target.h"

namespace octavo::simd {
OCTAVO_SIMD_BEGIN

constexpr int lanes = OCTAVO_HAS_AVX512 ? 16 : OCTAVO_HAS_AVX2 ? 8 : 4;
constexpr int registers = OCTAVO_HAS_AVX512 ? 32 : 16;
constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float log2_e = std::numbers::log2e_v<float>;

using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * lanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * lanes)));

inline Words bits_of(Floats x) { return reinterpret_cast<Words>(x); }
inline Floats from_bits(Words x) { return reinterpret_cast<Floats>(x); }

/// Reads a vector at any alignment.
template <class Vector>
inline Vector load_bytes(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof(vector));
  return vector;
}

inline Floats splat(float x) { return x - Floats{}; }

/// 0, 1, 2, ...
inline Ints lane_indices() {
  static constexpr std::int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_bytes<Ints>(indices);
}

/// a × b + c, fused where the instruction set can.
inline Floats fma(Floats a, Floats b, Floats c) {
#if OCTAVO_HAS_AVX512
  return _mm512_fmadd_ps(a, b, c);
#elif OCTAVO_HAS_AVX2
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

/// Gives `b` if either is NaN.
inline Floats max(Floats a, Floats b) {
#if OCTAVO_HAS_AVX512
  return _mm512_max_ps(a, b);
#elif OCTAVO_HAS_AVX2
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

/// Gives `b` if either is NaN.
inline Floats min(Floats a, Floats b) {
#if OCTAVO_HAS_AVX512
  return _mm512_min_ps(a, b);
#elif OCTAVO_HAS_AVX2
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

/// Bit i tells whether a[i] >= b[i].
inline unsigned at_least(Floats a, Floats b) {
#if OCTAVO_HAS_AVX512
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif OCTAVO_HAS_AVX2
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
#else
  const Ints bits = (a >= b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

/// Writes the lanes whose bit is set, in order, and returns their count. May overwrite a whole
/// vector's worth of `target`.
inline int compress(Floats x, unsigned chosen, float* target) {
#if OCTAVO_HAS_AVX512
  _mm512_storeu_ps(target, _mm512_maskz_compress_ps(chosen, x));
  return __builtin_popcount(chosen);
#else
  int count = 0;
  for (; chosen != 0; chosen &= chosen - 1) target[count++] = x[__builtin_ctz(chosen)];
  return count;
#endif
}

/// Lane i of the result is lane `Index[i]` of `a` followed by `b`.
template <int... Index>
inline Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, Ints{Index...});
#endif
}

using Lanes = std::make_integer_sequence<int, lanes>;

/// Lane i takes lane i ^ Distance.
template <int Distance, int... Lane>
inline Floats swap_lanes(Floats x, std::integer_sequence<int, Lane...> /*lanes*/) {
  return shuffle<(Lane ^ Distance)...>(x, x);
}

/// Folds the lanes in a fixed tree, and gives the result in every lane.
template <Floats (*Combine)(Floats, Floats), int Distance = lanes / 2>
inline Floats reduce(Floats x) {
  x = Combine(x, swap_lanes<Distance>(x, Lanes{}));
  if constexpr (Distance > 1) x = reduce<Combine, Distance / 2>(x);
  return x;
}

inline Floats add(Floats a, Floats b) { return a + b; }
inline float sum_of(Floats x) { return reduce<add>(x)[0]; }
inline float max_of(Floats x) { return reduce<max>(x)[0]; }
inline float min_of(Floats x) { return reduce<min>(x)[0]; }

/// Exchanges the odd runs of `Distance` lanes in `a` with the even runs in `b`.
template <int Distance, int... Lane>
inline void exchange(Floats& a, Floats& b, std::integer_sequence<int, Lane...> /*lanes*/) {
  const Floats even = shuffle<(Lane & Distance ? lanes + Lane - Distance : Lane)...>(a, b);
  b = shuffle<(Lane & Distance ? lanes + Lane : Lane + Distance)...>(a, b);
  a = even;
}

template <int Distance = lanes / 2>
[[gnu::always_inline]] inline void transpose(Floats (&square)[lanes]) {
  OCTAVO_UNROLL
  for (int i = 0; i < lanes; ++i) {
    if ((i & Distance) == 0) exchange<Distance>(square[i], square[i | Distance], Lanes{});
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(square);
}

/// 2^x within 3e-7, and exactly 1 at 0. Gives 0 below -125, stops growing at 127, and keeps NaN.
inline Floats exp2(Floats x) {
  constexpr float rounder = 0x1.8p23F + 127;  // leaves round(x) + 127 in a sum's last bits
  x = min(splat(127), x);
  const Floats shifted = x + rounder;
  const Floats fraction = x - (shifted - rounder);
  Floats series = splat(1.5403530e-4F);  // (ln 2)^n / n!, from n = 6 down
  series = fma(series, fraction, splat(1.3333558e-3F));
  series = fma(series, fraction, splat(9.6181291e-3F));
  series = fma(series, fraction, splat(5.5504109e-2F));
  series = fma(series, fraction, splat(2.4022651e-1F));
  series = fma(series, fraction, splat(6.9314718e-1F));
  series = fma(series, fraction, splat(1));
  return x < -125 ? Floats{} : series * from_bits(bits_of(shifted) << 23);
}

/// Takes a series near 0, where the exponential's form would lose the digits that a large soft cap
/// multiplies.
inline Floats tanh(Floats x) {
  const Floats square = x * x;
  const Floats series =
      x + x * square * (-1.0F / 3 + square * (2.0F / 15 - square * (17.0F / 315)));
  return square < 0.03F ? series : 1 - 2 / (exp2(x * (2 * log2_e)) + 1);
}

OCTAVO_SIMD_END
}  // namespace octavo::simd
