#pragma once

#include <cstdint>
#include <vector>

#include "ops/activations.h"
#include "ops/mismatches.h"

namespace octavo::ops::testing {

/// Some rows of an operand, as real values on the host.
struct Decoded {
  DType dtype = DType::f32;  ///< of the elements
  Rounding rounding = Rounding::none;
  std::int64_t first_row = 0;  ///< in the operand; all other rows here count from it
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::vector<float> values = {};
  std::vector<float> scales = {};  ///< [rows, spans]; 1 for plain activations

  /// The columns that share a scale.
  std::int64_t span() const { return rounding == Rounding::per_group ? group_columns : width; }
  std::int64_t spans() const { return ceil_div(width, span()); }
  const float* row(std::int64_t index) const { return &values[index * width]; }
  double scale(std::int64_t index, std::int64_t column) const {
    return scales[index * spans() + column / span()];
  }

  bool has_nan(std::int64_t index) const;
  double dot(std::int64_t index, const std::vector<double>& weights) const;
  /// `value`, or the nearest that the elements can hold there.
  double saturate(std::int64_t index, std::int64_t column, double value) const;

  /// Checks that a row is `exact` with the rounding that it claims, if `exact` was itself only
  /// known within the relative `slack`. A wrong scale is reported at column -1 - its group.
  void check_rounding(std::int64_t index, const float* exact, double slack,
                      Mismatches& wrong) const;
  /// The same for all rows.
  ::testing::AssertionResult is_rounding_of(const std::vector<float>& exact, double slack) const;
  /// Checks that each of a row's own scales takes its peak to e4m3's largest number.
  void check_scales(std::int64_t index, Mismatches& wrong) const;
};

}  // namespace octavo::ops::testing
