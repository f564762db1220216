#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/check.h"
#include "core/integer.h"
#include "device/driver.h"
#include "ops/matrix.h"

namespace octavo::ops::cpu {

inline void require_model_dtype(DType dtype) {
  require(dtype == DType::bf16 || dtype == DType::f16,
          "ops: weights must be bfloat16 or float16, but they are ", dtype);
}

/// Hands out long-lived memory from slabs of huge pages, which a GEMM streams through with few
/// TLB misses. A slab is released with the last allocation in it.
class WeightArena {
 public:
  /// Zeroed, and aligned to a cache line.
  device::Allocation allocate(std::size_t bytes);

 private:
  device::Allocation slab_;
  std::byte* next_ = nullptr;
  std::size_t free_ = 0;
};

/// Weights in the order that a GEMM reads them: for each expert, panel after panel of `panel_rows`
/// rows.
///
/// An FP16 or e4m3 panel is [depth, panel_rows]. A BF16 panel is [depth / 2, panel_rows, 2]: a
/// row's pair of columns is one 32-bit lane, which a dot-product instruction takes whole and a
/// shift or a mask widens. Rows and columns are padded with zeros.
class PackedMatrix final : public Matrix {
 public:
  static constexpr int panel_rows = 32;
  static constexpr int chunk_columns = 32;

  /// All zeros. Each row has `groups` scales, which is 0 unless it is e4m3.
  PackedMatrix(WeightArena& arena, const MatrixShape& shape, DType dtype, std::int64_t groups);

  static const PackedMatrix& of(const Matrix& matrix) {
    return static_cast<const PackedMatrix&>(matrix);
  }

  std::size_t bytes() const override {
    return shape().experts * panels() * panel_bytes() + scales_.size() * sizeof(float);
  }
  std::string_view kind() const override {
    return dtype_ == DType::e4m3 ? "widened fp8" : name_of(dtype_);
  }

  DType dtype() const { return dtype_; }
  /// The columns, padded to whole chunks.
  std::int64_t depth() const { return round_up(shape().columns, chunk_columns); }
  /// Of each expert.
  std::int64_t panels() const { return ceil_div(shape().rows, panel_rows); }
  std::int64_t panel_bytes() const { return depth() * panel_rows * size_of(dtype_); }
  const std::byte* panel(std::int64_t expert, std::int64_t index) const {
    return static_cast<const std::byte*>(memory_.get()) +
           (expert * panels() + index) * panel_bytes();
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
  /// A stacked row's index, when each expert's padding counts too.
  std::int64_t padded_row(std::int64_t row) const {
    return row / shape().rows * panels() * panel_rows + row % shape().rows;
  }

  DType dtype_;
  std::int64_t groups_;
  device::Allocation memory_;
  std::vector<float> scales_;
};

}  // namespace octavo::ops::cpu
