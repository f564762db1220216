#pragma once

// The host's codec for the 16-bit and 8-bit floating-point formats.

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "core/check.h"
#include "octavo/tensor.h"

namespace octavo {

/// A binary floating-point number of 8 or 16 bits. Without infinities, the top exponent holds
/// ordinary numbers and only the all-ones code is NaN.
template <int ExponentBits, int MantissaBits, bool HasInfinity>
struct SmallFloat {
  using Bits = std::conditional_t<ExponentBits + MantissaBits == 7, std::uint8_t, std::uint16_t>;

  static constexpr int width = 1 + ExponentBits + MantissaBits;
  static constexpr int bias = (1 << (ExponentBits - 1)) - 1;
  static constexpr std::uint32_t nan_code = (1U << (width - 1)) - 1;
  static constexpr std::uint32_t max_code = nan_code - (HasInfinity ? 1U << MantissaBits : 1U);

  Bits bits;

  /// Rounds to nearest even. Values past the largest finite one saturate; NaN stays NaN.
  static constexpr SmallFloat from(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = word & 0x7fffffff;
    const std::uint32_t code =
        magnitude > 0x7f800000 ? nan_code : std::min(round_magnitude(magnitude), max_code);
    return {static_cast<Bits>((word >> 31) << (width - 1) | code)};
  }

  constexpr explicit operator float() const {
    const std::uint32_t code = bits & nan_code;
    const std::uint32_t sign = static_cast<std::uint32_t>(bits >> (width - 1)) << 31;
    return std::bit_cast<float>(sign | widen_magnitude(code));
  }

 private:
  static constexpr int dropped = 23 - MantissaBits;
  static constexpr std::uint32_t rebias = static_cast<std::uint32_t>(127 - bias) << 23;
  /// The float whose last place is worth one subnormal step of this format.
  static constexpr std::uint32_t subnormal_base = rebias + ((dropped + 1U) << 23);

  static constexpr std::uint32_t round_magnitude(std::uint32_t magnitude) {
    if (rebias != 0 && magnitude < rebias + (1U << 23)) {
      const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>(subnormal_base);
      return std::bit_cast<std::uint32_t>(sum) - subnormal_base;
    }
    const std::uint32_t odd = (magnitude >> dropped) & 1;
    return (magnitude - rebias + (1U << (dropped - 1)) - 1 + odd) >> dropped;
  }

  static constexpr std::uint32_t widen_magnitude(std::uint32_t code) {
    if (code > max_code) return HasInfinity && code == max_code + 1 ? 0x7f800000 : 0x7fc00000;
    if (rebias != 0 && code < (1U << MantissaBits)) {
      return std::bit_cast<std::uint32_t>(std::bit_cast<float>(subnormal_base + code) -
                                          std::bit_cast<float>(subnormal_base));
    }
    return (code << dropped) + rebias;
  }
};

using Float16 = SmallFloat<5, 10, true>;
using BFloat16 = SmallFloat<8, 7, true>;
using E4M3 = SmallFloat<4, 3, false>;
using E5M2 = SmallFloat<5, 2, true>;

/// Rounds to any of the formats above, or keeps a float.
template <class T>
constexpr T narrow_to(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return T::from(value);
  }
}

/// Calls `function` with a value of the C++ type that stores `dtype`.
template <class Function>
decltype(auto) visit_float(DType dtype, Function&& function) {
  switch (dtype) {
    case DType::f32: return function(float{});
    case DType::f16: return function(Float16{});
    case DType::bf16: return function(BFloat16{});
    case DType::e4m3: return function(E4M3{});
    case DType::e5m2: return function(E5M2{});
    default: fail("expected a floating-point type, but got ", dtype);
  }
}

/// The magnitude at which an 8-bit or 16-bit format saturates.
inline float largest_finite(DType dtype) {
  return visit_float(dtype, []<class T>(T) { return static_cast<float>(narrow_to<T>(FLT_MAX)); });
}

/// Converts `count` contiguous host elements between floating-point formats. Neither side needs to
/// be aligned, since tensors in a checkpoint may not be.
void convert(const void* source, DType from, void* target, DType to, std::int64_t count);

}  // namespace octavo
