#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/cpu/panel_matrix.h"

namespace octavo::ops::cpu {

/// Weights in a `NarrowFormat`. A panel is read once from front to back:
///
///     [panel_rows] factors, if there are any, and then for each group of columns:
///       [panel_rows] scales
///       [panel_rows] zero points less the middle code, as signed bytes, if there are any
///       [steps, words of a step, panel_rows] 32-bit words of codes
///
/// A step is 8 columns, and a group is padded to whole steps. Integer codes are held less the
/// middle one, in two's complement. A word of 4-bit codes has the even columns in its low half and
/// the odd ones in its high half, so that one shift brings a pair to where BF16's dot product takes
/// it.
class NarrowMatrix final : public PanelMatrix {
 public:
  /// Four of the widest vectors: a single row of input then has enough sums in flight.
  static constexpr int panel_rows = 64;
  static constexpr int step_columns = 8;

  /// How an expert's padded columns come about.
  struct Columns {
    std::vector<std::int32_t> group_steps;
    /// The input column of each, or -1 for padding. Empty if each has its own.
    std::vector<std::int32_t> sources;
  };

  NarrowMatrix(WeightArena& arena, const MatrixShape& shape, const NarrowFormat& format);

  static const NarrowMatrix& of(const Matrix& matrix) {
    return static_cast<const NarrowMatrix&>(matrix);
  }

  std::size_t bytes() const override;
  std::string_view kind() const override { return kind_; }

  ScaleType scale_type() const { return scale_type_; }
  bool has_zero_points() const { return panel_shape().input_sums > 0; }
  bool has_factors() const { return has_factors_; }
  const Columns& columns(std::int64_t expert) const {
    return columns_[columns_.size() == 1 ? 0 : expert];
  }

  /// Sets one of the stacked rows from its form in `format`, which is the constructor's. Threads
  /// may write different rows at once.
  void write_row(std::int64_t row, const std::byte* source, const NarrowFormat& format);

 private:
  std::string_view kind_;
  ScaleType scale_type_;
  bool has_factors_;
  std::vector<Columns> columns_;
};

}  // namespace octavo::ops::cpu
