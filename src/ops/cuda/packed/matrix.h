#pragma once

#include <span>
#include <string_view>

#include "ops/cuda/matrix.h"
#include "ops/cuda/packed/pack.h"

namespace octavo::ops::cuda::packed {

/// Weights for `Method::packed`.
class PackedMatrix final : public CudaMatrix {
 public:
  /// Leaves them zeros, by work on `stream`, for `pack` to fill. `dtype` is the activations' type.
  PackedMatrix(const MatrixShape& shape, const WeightFormat& format, DType dtype,
               const device::Driver& driver, Stream stream);

  std::size_t bytes() const override;
  std::string_view kind() const override { return kind_; }

  PackTarget target() const;
  /// Frees what only `target` needs.
  void finish() { groups_ = code_places_ = {}; }

 private:
  std::string_view kind_;
  DType dtype_;
  bool has_tables_by_expert_;
  device::Tensor codes_;
  device::Tensor records_;
  device::Tensor factors_;
  // As in `Columns`.
  device::Tensor inputs_;
  device::Tensor groups_;
  device::Tensor code_places_;
};

}  // namespace octavo::ops::cuda::packed
