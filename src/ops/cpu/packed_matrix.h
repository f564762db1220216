#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/check.h"
#include "ops/cpu/panel_matrix.h"

namespace octavo::ops::cpu {

inline void require_model_dtype(DType dtype) {
  require(dtype == DType::bf16 || dtype == DType::f16,
          "ops: weights must be bfloat16 or float16, but they are ", dtype);
}

/// Weights of 16 bits, or FP8.
///
/// An FP16 or e4m3 panel is [depth, panel_rows]. A BF16 panel is [depth / 2, panel_rows, 2]: a
/// row's pair of columns is one 32-bit lane, which a dot-product instruction takes whole and a
/// shift or a mask widens.
class PackedMatrix final : public PanelMatrix {
 public:
  static constexpr int panel_rows = 32;
  static constexpr int chunk_columns = 32;

  /// All zeros. Each row has `groups` scales, which is 0 unless it is e4m3.
  PackedMatrix(WeightArena& arena, const MatrixShape& shape, DType dtype, std::int64_t groups);

  static const PackedMatrix& of(const Matrix& matrix) {
    return static_cast<const PackedMatrix&>(matrix);
  }

  std::size_t bytes() const override {
    return PanelMatrix::bytes() + scales_.size() * sizeof(float);
  }
  std::string_view kind() const override {
    return dtype_ == DType::e4m3 ? "widened fp8" : name_of(dtype_);
  }

  /// The columns that share a scale.
  std::int64_t group_width() const { return groups_ > 1 ? group_columns : depth(); }
  /// [groups, panel_rows]
  const float* panel_scales(std::int64_t expert, std::int64_t index) const {
    return scales_.data() + (expert * panels() + index) * groups_ * panel_rows;
  }

  /// Sets one of the stacked rows. Threads may write different rows at once.
  void write_row(std::int64_t row, const void* elements, const float* scales);
  /// Of a 16-bit matrix.
  void read_row(std::int64_t row, float* target) const;

 private:
  DType dtype_;
  std::int64_t groups_;
  std::vector<float> scales_;
};

}  // namespace octavo::ops::cpu
