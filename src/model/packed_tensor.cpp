#include "model/packed_tensor.h"

#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/integer.h"

namespace octavo::model {
namespace {

using ops::ScaleType;

int codes_in_word(const Packing& packing) { return 32 / bits_of(packing.code); }

bool is_transposed(const Packing& packing) {
  return packing.layout == CodeLayout::column_words || packing.layout == CodeLayout::shuffled_words;
}

/// For a tensor with something for each row and group.
Shape by_row_and_group(const Packing& packing, int rows, int groups) {
  return is_transposed(packing) ? Shape{groups, rows} : Shape{rows, groups};
}

Slab read_by_row(const Packing& packing, const Grid& grid, int expert, Range rows) {
  return is_transposed(packing) ? grid.columns(expert, rows) : grid.rows(expert, rows);
}

Grid find_codes(const Checkpoint& checkpoint, const std::string& name, const Packing& packing,
                int stack, int rows, int columns) {
  const auto find = [&](std::string_view dtype, const Shape& shape) {
    return Grid(FoundTensor::of_type(checkpoint, name, dtype), stack, shape);
  };
  const int in_byte = 8 / bits_of(packing.code);
  const int words = ceil_div(columns, codes_in_word(packing));
  const int group = packing.group_width(columns);
  switch (packing.layout) {
    case CodeLayout::row_words: return find("int32", {rows, words});
    case CodeLayout::row_bytes: return find("uint8", {rows, ceil_div(columns, in_byte)});
    case CodeLayout::row_blocks:
      return find("uint8", {rows, ceil_div(columns, group), ceil_div(group, in_byte)});
    case CodeLayout::column_words: return find("int32", {words, rows});
    case CodeLayout::shuffled_words: break;
  }
  require(in_byte == 2, "model: shuffled words hold 4-bit codes, but ", name, " has 8-bit ones");
  return find("int32", {columns, ceil_div(rows, 8)});
}

FoundTensor find_scales(const Checkpoint& checkpoint, const std::string& name, ScaleType type) {
  if (type == ScaleType::e4m3) return FoundTensor::of_type(checkpoint, name, "fp8_e4m3");
  if (type == ScaleType::e8m0) return FoundTensor::of_type(checkpoint, name, "uint8");
  return {checkpoint, name};
}

ScaleType type_of(const FoundTensor& scales, ScaleType named) {
  if (scales.element_bytes() == 1) return named;
  if (scales.dtype() == DType::f32) return ScaleType::f32;
  return scales.dtype() == DType::f16 ? ScaleType::f16 : ScaleType::bf16;
}

std::vector<float> read_factors(const FoundTensor& tensor, Factor use, int stack) {
  const bool is_one_each = stack > 0 && tensor.shape() == Shape{stack};
  require(tensor.shape().empty() || tensor.shape() == Shape{1} || is_one_each,
          "model.load: ", tensor.name(), " is ", describe(tensor.shape()),
          ", but it must be one number for each matrix");
  std::vector<float> factors = tensor.floats();
  for (float& factor : factors) {
    const float stored = factor;
    if (use == Factor::divides) factor = 1 / factor;
    require(std::isfinite(factor) && factor > 0, "model.load: ", tensor.name(), " holds ", stored,
            ", but a scale must be positive and finite; quantise the model again");
  }
  return factors;
}

/// From a byte for each 4-bit code to two in a byte.
Slab pair_nibbles(const Slab& codes) {
  const std::int64_t width = codes.width;
  Slab pairs(codes.height, ceil_div(width, 2), 1);
  for (std::int64_t row = 0; row < codes.height; ++row) {
    const std::byte* source = codes.at(row);
    std::byte* target = pairs.at(row);
    for (std::int64_t i = 0; i < width / 2; ++i) target[i] = source[2 * i] | source[2 * i + 1] << 4;
    if (width % 2 != 0) target[width / 2] = source[width - 1];
  }
  return pairs;
}

}  // namespace

PackedTensor::PackedTensor(const Checkpoint& checkpoint, const MatrixNames& names,
                           const Packing& packing, int stack, int rows, int columns)
    : packing_(packing),
      columns_(columns),
      groups_(ceil_div(columns, packing.group_width(columns))),
      codes_(find_codes(checkpoint, names.values, packing, stack, rows, columns)),
      scales_(find_scales(checkpoint, names.scales, packing.scale_type), stack,
              by_row_and_group(packing, rows, groups_)),
      scale_type_(type_of(scales_.tensor(), packing.scale_type)) {
  if (packing.has_zero_points || !names.zero_points.empty()) {
    zero_points_.emplace(
        FoundTensor::of_type(checkpoint, names.zero_points, "int32"), stack,
        by_row_and_group(packing, ceil_div(rows, codes_in_word(packing)), groups_));
  }
  if (!names.column_groups.empty()) {
    column_groups_.emplace(FoundTensor::of_type(checkpoint, names.column_groups, "int32"), stack,
                           Shape{columns});
  }
  if (packing.factor != Factor::none) {
    factors_ = read_factors({checkpoint, names.factor}, packing.factor, stack);
  }
}

Slab PackedTensor::codes(int expert, Range rows) const {
  if (packing_.layout != CodeLayout::shuffled_words) {
    return read_by_row(packing_, codes_, expert, rows);
  }
  return pair_nibbles(split_words(codes_, expert, rows, false));
}

Slab PackedTensor::scales(int expert, Range rows) const {
  Slab slab = read_by_row(packing_, scales_, expert, rows);
  for (std::int64_t i = 0; i < slab.height * slab.width; ++i) {
    require(std::isfinite(scale_at(slab.at(0), scale_type_, i)),
            "model.load: ", scales_.tensor().name(),
            " holds a scale that is not finite; quantise the model again");
  }
  return slab;
}

std::optional<Slab> PackedTensor::zero_points(int expert, Range rows) const {
  if (!zero_points_) return std::nullopt;
  Slab slab = split_words(*zero_points_, expert, rows, packing_.zero_points_less_one);
  const int middle = packing_.format().middle();
  for (const std::byte point : slab.data) {
    require(packing_.has_zero_points || std::to_integer<int>(point) == middle,
            "model.load: ", zero_points_->tensor().name(), " has a zero point of ",
            std::to_integer<int>(point),
            ", but the config calls for symmetric weights, whose zero point is ", middle,
            "; check that config.json belongs with these weights");
  }
  return slab;
}

std::vector<std::int32_t> PackedTensor::column_groups(int expert) const {
  std::vector<std::int32_t> groups(columns_);
  if (!column_groups_) {
    for (int i = 0; i < columns_; ++i) groups[i] = i / packing_.group_width(columns_);
    return groups;
  }
  column_groups_->read_rows(expert, {0, columns_}, groups.data());
  for (const std::int32_t group : groups) {
    require(group >= 0 && group < groups_, "model.load: ", column_groups_->tensor().name(),
            " names group ", group, ", but there are ", groups_, "; quantise the model again");
  }
  return groups;
}

Slab PackedTensor::split_words(const Grid& words, int expert, Range rows, bool is_less_one) const {
  const int bits = bits_of(packing_.code);
  const int in_word = codes_in_word(packing_);
  const int first = rows.begin / in_word;
  const Slab stored = read_by_row(packing_, words, expert,
                                  {first, ceil_div(rows.begin + rows.count, in_word) - first});
  const std::uint32_t mask = (1U << bits) - 1;
  const std::uint32_t ones = is_less_one ? 0xffffffff / mask : 0;
  const std::int64_t width = stored.width;
  Slab split(rows.count, width, 1);
  for (int row = 0; row < rows.count; ++row) {
    int place = (rows.begin + row) % in_word;
    if (packing_.layout == CodeLayout::shuffled_words) place = place / 2 + place % 2 * 4;
    const std::byte* source = stored.at((rows.begin + row) / in_word - first);
    std::byte* target = split.at(row);
    for (std::int64_t i = 0; i < width; ++i) {
      std::uint32_t word;
      std::memcpy(&word, source + i * sizeof(word), sizeof(word));
      target[i] = static_cast<std::byte>((word + ones) >> (place * bits) & mask);
    }
  }
  return split;
}

}  // namespace octavo::model
