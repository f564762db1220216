#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/integer.h"
#include "device/driver.h"
#include "ops/ops.h"

namespace octavo::ops::cpu {

/// Hands out long-lived memory from slabs of huge pages, which a product streams through with few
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

/// Weights in the order that a product reads them: panel after panel of `panel_rows` rows.
///
/// An FP16 or e4m3 panel is [depth, panel_rows]. A BF16 panel is [depth / 2, panel_rows, 2]: a
/// row's pair of columns is one 32-bit lane, which a dot-product instruction takes whole and a
/// shift or a mask widens. Rows and columns are padded with zeros.
class PackedMatrix final : public Matrix {
 public:
  static constexpr int panel_rows = 32;
  static constexpr int chunk_columns = 32;

  /// Writes one row in the matrix's type. Called from several threads at once.
  using RowSource = std::function<void(std::int64_t row, void* target)>;

  PackedMatrix(WeightArena& arena, DType dtype, std::int64_t rows, std::int64_t columns,
               const RowSource& source, int threads);

  /// An e4m3 matrix needs these before its first product: [rows] or [rows, groups].
  void set_scales(std::span<const float> scales);

  std::size_t bytes() const override {
    return panels() * panel_bytes() + scales_.size() * sizeof(float);
  }
  std::string_view kind() const override {
    return dtype_ == DType::e4m3 ? "widened fp8" : name_of(dtype_);
  }

  DType dtype() const { return dtype_; }
  std::int64_t rows() const { return rows_; }
  std::int64_t columns() const { return columns_; }
  /// The columns, padded to whole chunks.
  std::int64_t depth() const { return round_up(columns_, chunk_columns); }
  std::int64_t panels() const { return ceil_div(rows_, panel_rows); }
  std::int64_t panel_bytes() const { return depth() * panel_rows * size_of(dtype_); }
  const std::byte* panel(std::int64_t index) const {
    return static_cast<const std::byte*>(memory_.get()) + index * panel_bytes();
  }
  /// The columns that share a scale.
  std::int64_t group_width() const { return groups_ > 1 ? group_columns : depth(); }
  /// [groups, panel_rows]
  const float* panel_scales(std::int64_t index) const {
    return scales_.data() + index * groups_ * panel_rows;
  }

  void read_row(std::int64_t row, float* target) const;

 private:
  DType dtype_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::int64_t groups_ = 0;
  std::vector<float> scales_;
  device::Allocation memory_;  ///< last, because its size is `bytes()`
};

}  // namespace octavo::ops::cpu
