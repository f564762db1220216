#pragma once

#include <cstddef>
#include <cstdint>

#include "core/integer.h"
#include "device/driver.h"
#include "ops/matrix.h"

namespace octavo::ops::cpu {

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

/// Which kernel multiplies by a matrix.
enum class Elements : std::uint8_t { bf16, f16, e4m3, int4, int8, e2m1 };

struct PanelShape {
  int rows = 0;
  std::int64_t depth = 0;  ///< the columns, with their padding
  std::int64_t bytes = 0;
  std::int64_t input_notes = 0;  ///< the bytes that the kernel keeps beside each row of its input
};

/// Weights in the order that a GEMM reads them: for each expert, panel after panel of rows. Rows
/// and columns are padded with zeros.
class PanelMatrix : public Matrix {
 public:
  static const PanelMatrix& of(const Matrix& matrix) {
    return static_cast<const PanelMatrix&>(matrix);
  }

  std::size_t bytes() const override { return shape().experts * panels() * panel_bytes(); }

  Elements elements() const { return elements_; }
  const PanelShape& panel_shape() const { return panel_; }
  std::int64_t depth() const { return panel_.depth; }
  /// Of each expert.
  std::int64_t panels() const { return ceil_div(shape().rows, panel_.rows); }
  std::int64_t panel_bytes() const { return panel_.bytes; }
  const std::byte* panel(std::int64_t expert, std::int64_t index) const {
    return memory() + (expert * panels() + index) * panel_bytes();
  }

 protected:
  /// All zeros.
  PanelMatrix(WeightArena& arena, const MatrixShape& shape, Elements elements,
              const PanelShape& panel)
      : Matrix(shape),
        elements_(elements),
        panel_(panel),
        memory_(arena.allocate(PanelMatrix::bytes())) {}

  std::byte* memory() const { return static_cast<std::byte*>(memory_.get()); }
  /// A stacked row's index, when each expert's padding counts too.
  std::int64_t padded_row(std::int64_t row) const {
    return row / shape().rows * panels() * panel_.rows + row % shape().rows;
  }

 private:
  Elements elements_;
  PanelShape panel_;
  device::Allocation memory_;
};

}  // namespace octavo::ops::cpu
