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
///       [panel_rows] zero points, if there are any
///       [steps, words of a step, panel_rows] 32-bit words of codes
///
/// A step is 8 columns, and a group is padded to whole steps. A word has its even columns in its
/// low half and its odd ones in its high half, so that a shift and a mask give two neighbours as
/// 16-bit integers.
class NarrowMatrix final : public PanelMatrix {
 public:
  /// Four of the widest vectors: a single row of input then has enough sums in flight.
  static constexpr int panel_rows = 64;
  static constexpr int step_columns = 8;
  /// A group is cut into runs of so many steps at most. A run's inputs are rounded to 16-bit
  /// integers together, and its sums fit 32 bits.
  static constexpr int run_steps = 16;

  /// What the kernel notes of a row's inputs in one run.
  struct RunNote {
    float unit;        ///< what an integer of 1 stands for
    std::int32_t sum;  ///< of the integers
  };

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
  bool has_zero_points() const { return has_zero_points_; }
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
  bool has_zero_points_;
  bool has_factors_;
  std::vector<Columns> columns_;
};

}  // namespace octavo::ops::cpu
