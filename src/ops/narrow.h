#pragma once

// Weights of 4 or 8 bits with a scale for each group of columns, in the one form that every stored
// packing is turned into, and that each back end repacks for its own kernels.
//
//     weight = (the code's value - zero point) × scale × factor

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "core/codec.h"
#include "core/host_device.h"

namespace octavo::ops {

enum class Code : std::uint8_t {
  int4,  ///< 0 to 15. Without zero points, 8 stands for zero.
  int8,  ///< 0 to 255. Without zero points, 128 stands for zero.
  e2m1,  ///< FP4: a sign in bit 3, and a magnitude from `e2m1_magnitudes`. It has no zero points.
};

constexpr float e2m1_magnitudes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};

constexpr int bits_of(Code code) { return code == Code::int8 ? 8 : 4; }

/// Scales are finite, and may be zero or negative.
enum class ScaleType : std::uint8_t {
  f32,
  f16,
  bf16,
  e4m3,
  e8m0,  ///< 2^(byte - 127), where 0 stands for zero
};

constexpr int size_of(ScaleType type) {
  if (type == ScaleType::f32) return 4;
  return type == ScaleType::f16 || type == ScaleType::bf16 ? 2 : 1;
}

/// Which of a row's codes share a scale, and which input each multiplies.
struct ColumnGroups {
  /// Group g has the codes from `ends[g - 1]` up to `ends[g]`. Groups have one width, except where
  /// a row's end or a rank's share cuts them: that shortens the first and the last, or, with an
  /// `order`, any of them, even to nothing.
  std::vector<std::int32_t> ends = {};
  /// Optional: code i multiplies input column `order[i]`.
  std::vector<std::int32_t> order = {};

  /// Of `count` columns from `first` on, in a row whose groups have `width`.
  static ColumnGroups in_order(int first, int count, int width);

  int begin_of(int group) const { return group == 0 ? 0 : ends[group - 1]; }
  bool operator==(const ColumnGroups&) const = default;
};

/// Where the parts of a row lie, in bytes. Its codes come first, and a byte of 4-bit codes has the
/// earlier one in its low half. Nothing is aligned.
struct NarrowRow {
  std::int64_t scales = 0;       ///< one for each group
  std::int64_t zero_points = 0;  ///< a byte for each group, if there are any
  std::int64_t factor = 0;       ///< a float32, if there is one
  std::int64_t bytes = 0;
};

struct NarrowFormat {
  Code code = Code::int4;
  ScaleType scale_type = ScaleType::f16;
  bool has_zero_points = false;
  bool has_factor = false;
  /// One for all experts, or one for each. All have as many groups.
  std::vector<ColumnGroups> groups = {};

  const ColumnGroups& groups_of(std::int64_t expert) const {
    return groups[groups.size() == 1 ? 0 : expert];
  }
  int group_count() const { return static_cast<int>(groups.front().ends.size()); }
  int columns() const { return groups.front().ends.back(); }
  /// The zero point of an integer format that has none.
  int middle() const { return 1 << (bits_of(code) - 1); }
  NarrowRow row() const;
  /// "int4", "int8", "mxfp4" or "nvfp4".
  std::string_view name() const;

  /// A row's weights, in the order of the input's columns.
  void widen(const std::byte* source, std::int64_t expert, std::span<float> weights) const;
  /// Writes a row of random weights. It depends on nothing but the format and the arguments.
  void draw(float deviation, std::uint64_t seed, std::int64_t index, std::byte* target) const;
};

OCTAVO_HOST_DEVICE int code_at(const std::byte* codes, int bits, std::int64_t index) {
  if (bits == 8) return std::to_integer<int>(codes[index]);
  return std::to_integer<int>(codes[index / 2]) >> (index % 2 * 4) & 15;
}

template <class T>
OCTAVO_HOST_DEVICE float read_as(const std::byte* elements, std::int64_t index) {
  T value;
  std::memcpy(&value, elements + index * sizeof(T), sizeof(T));
  return static_cast<float>(value);
}

OCTAVO_HOST_DEVICE float scale_at(const std::byte* scales, ScaleType type, std::int64_t index) {
  switch (type) {
    case ScaleType::f32: return read_as<float>(scales, index);
    case ScaleType::f16: return read_as<Float16>(scales, index);
    case ScaleType::bf16: return read_as<BFloat16>(scales, index);
    case ScaleType::e4m3: return read_as<E4M3>(scales, index);
    case ScaleType::e8m0: break;
  }
  return std::bit_cast<float>(std::to_integer<std::uint32_t>(scales[index]) << 23);
}

}  // namespace octavo::ops
