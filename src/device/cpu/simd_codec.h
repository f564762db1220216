#pragma once

// Loads and stores between vectors of floats and every storage format, with the same bits as
// core/codec.h. Pointers need no alignment.

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/codec.h"
#include "device/cpu/simd.h"

namespace octavo::simd {
OCTAVO_SIMD_BEGIN

using Shorts = std::uint16_t __attribute__((vector_size(2 * lanes)));
using Bytes = std::uint8_t __attribute__((vector_size(lanes)));

inline Words zero_extend(Shorts x) {
#if OCTAVO_HAS_AVX512
  return reinterpret_cast<Words>(_mm512_cvtepu16_epi32(reinterpret_cast<__m256i>(x)));
#elif OCTAVO_HAS_AVX2
  return reinterpret_cast<Words>(_mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

inline Shorts load_sign_extended(const void* bytes) {
#if OCTAVO_HAS_AVX512
  return reinterpret_cast<Shorts>(_mm256_cvtepi8_epi16(load_bytes<__m128i>(bytes)));
#elif OCTAVO_HAS_AVX2
  return reinterpret_cast<Shorts>(_mm_cvtepi8_epi16(_mm_loadu_si64(bytes)));
#else
  using SignedBytes = std::int8_t __attribute__((vector_size(lanes)));
  return __builtin_convertvector(load_bytes<SignedBytes>(bytes), Shorts);
#endif
}

inline Floats widen_float16(Shorts codes) {
#if OCTAVO_HAS_AVX512
  return _mm512_cvtph_ps(reinterpret_cast<__m256i>(codes));
#elif OCTAVO_HAS_AVX2
  return _mm256_cvtph_ps(reinterpret_cast<__m128i>(codes));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(codes));
#else
  const Words words = zero_extend(codes);
  const auto magnitude = reinterpret_cast<Ints>(words & 0x7fff);
  const Words normal = ((words & 0x7fff) << 13) + (112U << 23);
  const Words subnormal = bits_of(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return from_bits((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (words >> 15) << 31);
#endif
}

inline Floats load(const float* source) { return load_bytes<Floats>(source); }

inline Floats load(const Float16* source) { return widen_float16(load_bytes<Shorts>(source)); }

inline Floats load(const BFloat16* source) {
  return from_bits(zero_extend(load_bytes<Shorts>(source)) << 16);
}

inline Floats load(const E5M2* source) { return widen_float16(load_sign_extended(source) << 8); }

inline Floats load(const E4M3* source) {
  // Shifted, a code reads as an FP16 of 1/256 its value, but for a copy of the sign in the top
  // exponent bit. Only the NaN code carries into that bit, so the xor sets it for NaN alone.
  const Shorts shifted = load_sign_extended(source) << 7;
  return widen_float16(shifted ^ ((shifted + 0x80) & 0x4000)) * 256;
}

inline void store(Floats x, float* target) {
  // Unlike memcpy, this tells the compiler that nothing but floats can change.
  using Unaligned [[gnu::aligned(alignof(float))]] = Floats;
  *reinterpret_cast<Unaligned*>(target) = x;
}

/// Rounds to nearest even and saturates, as `SmallFloat::from` does.
template <int ExponentBits, int MantissaBits, bool HasInfinity>
inline void store(Floats x, SmallFloat<ExponentBits, MantissaBits, HasInfinity>* target) {
  using Format = SmallFloat<ExponentBits, MantissaBits, HasInfinity>;
  constexpr int dropped = 23 - MantissaBits;
  constexpr std::uint32_t rebias = (127U - Format::bias) << 23;

  const Words magnitude = bits_of(x) & 0x7fffffff;
  const Words odd = (magnitude >> dropped) & 1;
  Words code = (magnitude - rebias + ((1U << (dropped - 1)) - 1) + odd) >> dropped;
  if constexpr (rebias != 0) {
    // Adding a float whose last place is one subnormal step makes the hardware round.
    const Words base = Words{} + (rebias + ((dropped + 1U) << 23));
    const Words subnormal = bits_of(from_bits(magnitude) + from_bits(base)) - base;
    code = magnitude < rebias + (1U << 23) ? subnormal : code;
  }
  code = code < Format::max_code ? code : Words{} + Format::max_code;
  code = magnitude > 0x7f800000 ? Words{} + Format::nan_code : code;
  code |= (bits_of(x) >> 31) << (Format::width - 1);

  const Shorts shorts = __builtin_convertvector(code, Shorts);
  if constexpr (Format::width == 16) {
    std::memcpy(target, &shorts, sizeof(shorts));
  } else {
    const Bytes bytes = __builtin_convertvector(shorts, Bytes);
    std::memcpy(target, &bytes, sizeof(bytes));
  }
}

// A row's last vector may be short. These touch only the first `count` elements, so a tail goes
// through the same arithmetic as the rest.

template <class T>
[[gnu::noinline, gnu::pure]] Floats load_short(const T* source, std::int64_t count,
                                               T padding = {}) {
  T padded[lanes];
  for (int i = 0; i < lanes; ++i) padded[i] = i < count ? source[i] : padding;
  return load(padded);
}

template <class T>
inline Floats load(const T* source, std::int64_t count, T padding = {}) {
  if (count >= lanes) [[likely]] {
    return load(source);
  }
  return load_short(source, count, padding);
}

template <class T>
inline void store(Floats x, T* target, std::int64_t count) {
  if (count >= lanes) [[likely]] {
    return store(x, target);
  }
  T padded[lanes];
  store(x, padded);
  for (int i = 0; i < count; ++i) target[i] = padded[i];
}

OCTAVO_SIMD_END
}  // namespace octavo::simd
