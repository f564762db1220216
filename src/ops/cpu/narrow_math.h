#pragma once

// How each instruction set multiplies by narrow codes. A kind of arithmetic says how it stores its
// input, and takes a step's 8 columns in `parts` instructions. `weights` gives one part's, for the
// vector of a panel's rows whose first word is at `words`.

#include <cstring>

#include "device/cpu/simd_codec.h"
#include "ops/cpu/narrow_matrix.h"

namespace octavo::ops::cpu {
OCTAVO_SIMD_BEGIN

using StepInputs = float[NarrowMatrix::step_columns];

/// Activations stay FP32, and a part is one column.
struct FloatInputs {
  using Input = float;
  static constexpr int parts = NarrowMatrix::step_columns;

  /// Leaves `x` rounded as it is stored.
  static void store(StepInputs& x, Input* target) { std::memcpy(target, x, sizeof(x)); }
  static simd::Floats add(const Input* x, int part, simd::Floats weights, simd::Floats sum) {
    return simd::fma(simd::splat(x[part]), weights, sum);
  }
};

/// The `Bits` bits of each word from bit `low` up, read in two's complement.
template <int Bits>
inline simd::Floats signed_field(simd::Words words, int low) {
  const auto raised = reinterpret_cast<simd::Ints>(words << (32 - Bits - low));
  return __builtin_convertvector(raised >> (32 - Bits), simd::Floats);
}

/// Where in a word of 4-bit codes a column lies.
constexpr int nibble_bit(int column) { return column / 2 * 4 + column % 2 * 16; }

struct Int8Math : FloatInputs {
  static constexpr int bits = 8;

  explicit Int8Math(Elements /*elements*/) {}
  static simd::Floats weights(const std::byte* words, int part) {
    const std::byte* own = words + part / 4 * NarrowMatrix::panel_rows * sizeof(std::uint32_t);
    return signed_field<8>(simd::load_bytes<simd::Words>(own), part % 4 * 8);
  }
};

#if OCTAVO_HAS_AVX512
/// What each of the 16 held codes stands for.
inline simd::Floats code_values(Elements elements) {
  if (elements == Elements::int4) {
    return signed_field<4>(reinterpret_cast<simd::Words>(simd::lane_indices()), 0);
  }
  const __m256 magnitudes = _mm256_loadu_ps(e2m1_magnitudes);
  return _mm512_insertf32x8(_mm512_broadcast_f32x8(magnitudes), -magnitudes, 1);
}
#endif

#if OCTAVO_HAS_BF16_DOT
/// Codes are looked up in a register, two columns at once. BF16 holds their values exactly, and x
/// is rounded to it.
struct TableMath {
  using Input = BFloat16;
  static constexpr int bits = 4;
  static constexpr int parts = NarrowMatrix::step_columns / 2;

  /// A look-up reads five bits, so the table is there twice.
  explicit TableMath(Elements elements)
      : table(reinterpret_cast<__m512i>(
            _mm512_cvtne2ps_pbh(code_values(elements), code_values(elements)))) {}

  static void store(StepInputs& x, Input* target) {
    const auto rounded = reinterpret_cast<__m128i>(_mm256_cvtneps_pbh(_mm256_loadu_ps(x)));
    std::memcpy(target, &rounded, sizeof(rounded));
    _mm256_storeu_ps(x, _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(rounded), 16)));
  }
  __m512i weights(const std::byte* words, int part) const {
    const simd::Words pairs = simd::load_bytes<simd::Words>(words) >> nibble_bit(2 * part);
    return _mm512_permutexvar_epi16(reinterpret_cast<__m512i>(pairs), table);
  }
  static simd::Floats add(const Input* x, int part, __m512i weights, simd::Floats sum) {
    const __m512i pair = _mm512_set1_epi32(simd::load_bytes<std::int32_t>(x + 2 * part));
    return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(weights),
                            reinterpret_cast<__m512bh>(pair));
  }

  __m512i table;
};
#elif OCTAVO_HAS_AVX512
/// Codes are looked up in a register.
struct TableMath : FloatInputs {
  static constexpr int bits = 4;

  explicit TableMath(Elements elements) : table(code_values(elements)) {}
  simd::Floats weights(const std::byte* words, int part) const {
    const simd::Words codes = simd::load_bytes<simd::Words>(words) >> nibble_bit(part);
    return _mm512_permutexvar_ps(reinterpret_cast<__m512i>(codes), table);
  }

  simd::Floats table;
};
#endif

#if OCTAVO_HAS_AVX512
using Int4Math = TableMath;
using E2M1Math = TableMath;
#else
struct Int4Math : FloatInputs {
  static constexpr int bits = 4;

  explicit Int4Math(Elements /*elements*/) {}
  static simd::Floats weights(const std::byte* words, int part) {
    return signed_field<4>(simd::load_bytes<simd::Words>(words), nibble_bit(part));
  }
};

struct E2M1Math : FloatInputs {
  static constexpr int bits = 4;

  explicit E2M1Math(Elements /*elements*/) {}
  static simd::Floats weights(const std::byte* words, int part) {
    const simd::Words codes = simd::load_bytes<simd::Words>(words) >> nibble_bit(part);
    return simd::from_bits(simd::bits_of(magnitudes(codes)) | (codes & 8) << 28);
  }
  static simd::Floats magnitudes(simd::Words codes) {
#if OCTAVO_HAS_AVX2
    return _mm256_permutevar8x32_ps(simd::load(e2m1_magnitudes), reinterpret_cast<__m256i>(codes));
#else
    // As a float's exponent and first fraction bit, the codes 0 and 1 give 0.5 and 0.75, and the
    // rest are right.
    const simd::Floats normal = simd::from_bits(((codes & 7) << 22) + (126U << 23));
    return simd::min(normal, normal + normal - 1);
#endif
  }
};
#endif

OCTAVO_SIMD_END
}  // namespace octavo::ops::cpu
