#include "ops/weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ostream>

#include "core/codec.h"
#include "core/random.h"

namespace octavo::ops::testing {
namespace {

constexpr float code_deviation = 100;

bool has_groups(Scales scales) {
  return scales == Scales::blocks || scales == Scales::broken_blocks;
}

int block_rows(const Weights& weights) {
  return weights.encoding.scales == Scales::blocks ? group_columns : 1;
}

DType element_dtype(const Weights& weights) {
  return weights.encoding.scales == Scales::none ? weights.wide : DType::e4m3;
}

float deviation(const Weights& weights) {
  if (weights.encoding.scales != Scales::none) return code_deviation;
  return 1 / std::sqrt(static_cast<float>(weights.shape.columns));
}

/// `block` counts through all experts.
float scale(const Weights& weights, std::int64_t block, std::int64_t group) {
  if (weights.encoding.scales == Scales::none) return 1;
  const float typical = 1 / code_deviation / std::sqrt(static_cast<float>(weights.shape.columns));
  if (weights.encoding.scales == Scales::found) {
    return std::ldexp(1.0F, std::ilogb(typical) + static_cast<int>(block % 3) - 1);
  }
  return (0.5F + random_uniform(block, 7 * group)) * typical;
}

std::vector<float> elements(const Weights& weights, std::int64_t stacked_row) {
  const std::int64_t columns = weights.shape.columns;
  const float spread = deviation(weights);
  std::vector<float> row(columns);
  visit_float(element_dtype(weights), [&]<class T>(T) {
    for (std::int64_t i = 0; i < columns; ++i) {
      const float value = spread * random_bell(weights.seed, stacked_row * columns + i);
      row[i] = static_cast<float>(narrow_to<T>(value));
    }
  });
  // With this peak and a power of two as the scale, quantising finds the same codes again.
  if (weights.encoding.scales == Scales::found) row[stacked_row % columns] = 448;
  return row;
}

/// A drawn row has scales of one size. Here, a random half of its groups get smaller ones.
void draw_narrow_row(const Weights& weights, std::int64_t stacked_row, std::byte* target) {
  const NarrowFormat& format = weights.narrow.value();
  const float spread = (1 + 0.1F * (stacked_row % 3)) / std::sqrt(1.0F * weights.shape.columns);
  format.draw(spread, weights.seed, stacked_row, target);
  const int size = size_of(format.scale_type);
  // The exponent's lowest bit in a scale's last byte.
  const int step = size == 2 ? 4 : format.scale_type == ScaleType::e4m3 ? 8 : 1;
  for (int group = 0; group < format.group_count(); ++group) {
    if (random_bits(stacked_row, group) % 2 == 0) continue;
    std::byte& top = target[format.row().scales + (group + 1) * size - 1];
    top = static_cast<std::byte>(std::to_integer<int>(top) - step);
  }
}

}  // namespace

std::optional<NarrowFormat> narrow_format(const MatrixShape& shape, Encoding encoding) {
  const auto columns = static_cast<int>(shape.columns);
  const auto of = [&](int width) { return std::vector{ColumnGroups::in_order(0, columns, width)}; };
  switch (encoding.scales) {
    case Scales::gptq: return NarrowFormat{Code::int4, ScaleType::f16, false, false, of(128)};
    case Scales::awq: return NarrowFormat{Code::int4, ScaleType::f16, true, false, of(32)};
    case Scales::int8: return NarrowFormat{Code::int8, ScaleType::f32, true, false, of(64)};
    case Scales::mxfp4: return NarrowFormat{Code::e2m1, ScaleType::e8m0, false, false, of(32)};
    case Scales::nvfp4: return NarrowFormat{Code::e2m1, ScaleType::e4m3, false, true, of(16)};
    case Scales::reordered: break;
    default: return {};
  }
  NarrowFormat format{Code::int4, ScaleType::f16, false, false,
                      std::vector(shape.experts, of(64)[0])};
  for (int expert = 0; expert < shape.experts; ++expert) {
    std::vector<std::int32_t>& order = format.groups[expert].order;
    order.resize(columns);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int column) { return random_bits(expert, column); });
  }
  return format;
}

std::vector<Encoding> narrow_encodings() {
  return {{Scales::gptq}, {Scales::awq},   {Scales::reordered},
          {Scales::int8}, {Scales::mxfp4}, {Scales::nvfp4}};
}

std::vector<Encoding> all_encodings() {
  std::vector<Encoding> encodings = {
      {}, {Scales::found, Rounding::none}, {Scales::found, Rounding::per_row}};
  for (const Scales scales : {Scales::rows, Scales::blocks, Scales::broken_blocks}) {
    for (const Rounding rounding : all_roundings) encodings.push_back({scales, rounding});
  }
  return encodings;
}

std::vector<Encoding> main_encodings() {
  return {{},
          {Scales::rows, Rounding::none},
          {Scales::rows, Rounding::fixed},
          {Scales::rows, Rounding::per_row},
          block_fp8,
          {Scales::broken_blocks, Rounding::per_group}};
}

const char* name_of(Rounding rounding) {
  constexpr const char* names[] = {"none", "fixed", "per_row", "per_group"};
  return names[static_cast<int>(rounding)];
}

std::ostream& operator<<(std::ostream& out, Encoding encoding) {
  constexpr const char* names[] = {
      "16-bit",       "e4m3 by row", "e4m3 by block", "e4m3 by row and group",
      "e4m3 on load", "GPTQ",        "AWQ",           "reordered INT4",
      "INT8",         "MXFP4",       "NVFP4"};
  return out << names[static_cast<int>(encoding.scales)] << ", rounding "
             << name_of(encoding.rounding);
}

WeightFormat Weights::format() const {
  if (narrow) return {.dtype = wide, .narrow = narrow};
  WeightFormat format = {.dtype = element_dtype(*this),
                         .block_rows = block_rows(*this),
                         .input = {encoding.rounding, input_scale}};
  if (encoding.scales == Scales::none || encoding.scales == Scales::found) return format;
  const std::int64_t groups =
      has_groups(encoding.scales) ? ceil_div(shape.columns, group_columns) : 1;
  format.scales.resize(shape.experts * ceil_div(shape.rows, format.block_rows) * groups);
  for (std::int64_t i = 0; i < std::ssize(format.scales); ++i) {
    format.scales[i] = scale(*this, i / groups, i % groups);
  }
  return format;
}

RowSource Weights::source() const {
  if (narrow) {
    return {.read = [this, bytes = narrow->row().bytes](std::int64_t first, std::int64_t count,
                                                        void* target) {
      for (std::int64_t i = 0; i < count; ++i)
        draw_narrow_row(*this, first + i, static_cast<std::byte*>(target) + i * bytes);
    }};
  }
  const DType dtype = encoding.scales == Scales::found ? wide : element_dtype(*this);
  const auto read = [this, dtype](std::int64_t first, std::int64_t count, void* target) {
    for (std::int64_t i = 0; i < count; ++i) {
      std::vector<float> row = elements(*this, first + i);
      if (encoding.scales == Scales::found) {
        const float factor = scale(*this, first + i, 0);
        for (float& value : row) value *= factor;
      }
      convert(row.data(), DType::f32,
              static_cast<std::byte*>(target) + i * shape.columns * size_of(dtype), dtype,
              shape.columns);
    }
  };
  return {.dtype = dtype, .read = read};
}

std::unique_ptr<Matrix> Weights::make(MatrixMaker& maker) const {
  const bool is_large = shape.stacked_rows() * shape.columns > 1 << 20;
  if (is_large && !narrow && encoding.scales != Scales::found) {
    return maker.random(shape, format(), deviation(*this), seed);
  }
  return maker.load(shape, format(), source());
}

std::vector<double> Weights::real_row(std::int64_t expert, std::int64_t row) const {
  if (narrow) {
    std::vector<std::byte> stored(narrow->row().bytes);
    std::vector<float> real(shape.columns);
    draw_narrow_row(*this, expert * shape.rows + row, stored.data());
    narrow->widen(stored.data(), expert, real);
    return {real.begin(), real.end()};
  }
  const std::vector<float> stored = elements(*this, expert * shape.rows + row);
  const std::int64_t block =
      expert * ceil_div(shape.rows, block_rows(*this)) + row / block_rows(*this);
  std::vector<double> real(stored.size());
  double factor = 0;
  for (std::int64_t i = 0; i < shape.columns; ++i) {
    if (i % group_columns == 0) {
      factor = scale(*this, block, has_groups(encoding.scales) ? i / group_columns : 0);
    }
    real[i] = stored[i] * factor;
  }
  return real;
}

}  // namespace octavo::ops::testing
