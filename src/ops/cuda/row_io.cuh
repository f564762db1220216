#pragma once

// How a kernel reads a product's `Result`, and writes the next product's `Operand`.

#include "core/integer.h"
#include "ops/cuda/block.cuh"
#include "ops/fp8.h"

namespace octavo::ops::cuda {

/// One row of a `Result`.
class RowReader {
 public:
  /// Reads the row's scale at once, so a `RowWriter` of the same block may then replace it.
  __device__ __forceinline__ RowReader(const Result& result, std::int64_t row)
      : result_(result),
        start_(row * result.shape[1]),
        scale_(result.row_scales == nullptr ? 1 : result.row_scales[row]) {}

  __device__ __forceinline__ Octet operator()(int column) const {
    Octet octet = Octet::load(result_.data, result_.dtype, start_ + column);
    if (result_.column_scales != nullptr) {
      const Octet scales = Octet::load(result_.column_scales, DType::f32, column);
#pragma unroll
      for (int i = 0; i < Octet::size; ++i) octet[i] *= scale_ * scales[i];
    }
    return octet;
  }

 private:
  const Result& result_;
  std::int64_t start_;
  float scale_;
};

/// Fills row `blockIdx.x` of an `Operand`. The blocks along y share the row, but there must be only
/// one for `Rounding::per_row`.
class RowWriter {
 public:
  /// The octets that a thread keeps in registers while its block seeks the row's peak.
  static constexpr int held_octets = 4;

  __device__ __forceinline__ explicit RowWriter(const Operand& out)
      : out_(out),
        width_(static_cast<int>(out.shape[1])),
        first_(static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x) * Octet::size),
        stride_(static_cast<int>(gridDim.y * blockDim.x) * Octet::size) {}

  /// `compute(column)` gives the octet that starts there. It may be asked twice.
  template <Rounding Kind, class Compute>
  __device__ __forceinline__ void write(Compute compute) const {
    if constexpr (Kind == Rounding::per_row) {
      write_with_row_scale(compute);
    } else if constexpr (Kind == Rounding::per_group) {
      write_with_group_scales(compute);
    } else {
      for (int column = first_; column < width_; column += stride_) {
        if constexpr (Kind == Rounding::fixed) {
          store_codes(compute(column), out_.fixed_scale, column);
        } else {
          compute(column).store(out_.data, out_.dtype, index_of(column));
        }
      }
    }
  }

 private:
  template <class Compute>
  __device__ __forceinline__ void write_with_row_scale(Compute compute) const {
    const int rest = first_ + held_octets * stride_;
    Octet held[held_octets] = {};
    float peak = 0;
#pragma unroll
    for (int i = 0; i < held_octets; ++i) {
      if (first_ + i * stride_ < width_) held[i] = compute(first_ + i * stride_);
    }
#pragma unroll
    for (const Octet& octet : held) peak = max(peak, octet.peak());
    for (int column = rest; column < width_; column += stride_) {
      peak = max(peak, compute(column).peak());
    }

    const float scale = scale_for_peak(reduce_block(peak, Max{}));
    if (threadIdx.x == 0) out_.scales[blockIdx.x] = scale;
#pragma unroll
    for (int i = 0; i < held_octets; ++i) {
      if (first_ + i * stride_ < width_) store_codes(held[i], scale, first_ + i * stride_);
    }
    for (int column = rest; column < width_; column += stride_) {
      store_codes(compute(column), scale, column);
    }
  }

  /// Half a warp takes a group. Whole warps stay in the loop, for the sake of its shuffles.
  template <class Compute>
  __device__ __forceinline__ void write_with_group_scales(Compute compute) const {
    const unsigned padded_rows = round_up(gridDim.x, row_multiple);
    for (int column = first_; column < round_up(width_, warp_size * Octet::size);
         column += stride_) {
      const Octet octet = column < width_ ? compute(column) : Octet{};
      const float scale =
          scale_for_peak(reduce_lanes(octet.peak(), Max{}, group_columns / Octet::size));
      if (column >= width_) continue;
      store_codes(octet, scale, column);
      if (column % group_columns == 0) {
        out_.scales[column / group_columns * padded_rows + blockIdx.x] = scale;
      }
    }
  }

  __device__ __forceinline__ void store_codes(Octet octet, float scale, int column) const {
    const float inverse = 1 / scale;
#pragma unroll
    for (float& value : octet.values) value *= inverse;
    octet.store_e4m3(out_.data, index_of(column));
  }

  __device__ __forceinline__ std::int64_t index_of(int column) const {
    return std::int64_t{blockIdx.x} * width_ + column;
  }

  const Operand& out_;
  int width_;
  int first_;  ///< this thread's columns are `first_` + i × `stride_`
  int stride_;
};

}  // namespace octavo::ops::cuda
