#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <optional>

#include "ops/cuda/matrix.h"

namespace octavo::ops::cuda {

/// Octavo's own products for Hopper. Each declines the shapes at which cuBLASLt's is faster.
class HopperProducts {
 public:
  /// Null if the library was built without sm_90a.
  static std::unique_ptr<HopperProducts> make(const device::Driver& driver);

  virtual ~HopperProducts() = default;

  /// As `Ops::linear`.
  virtual std::optional<Result> linear(const Operand& x, const CudaMatrix& weights,
                                       const TensorView& out, cudaStream_t stream) = 0;
  /// residual += x × weightsᵀ. Returns whether it took the shape.
  virtual bool add_linear(const Operand& x, const CudaMatrix& weights, const TensorView& residual,
                          cudaStream_t stream) = 0;
  /// As `Ops::gated_linear`, for a plain `out`. Returns whether it took the shape.
  virtual bool gated_linear(const Operand& x, const CudaMatrix& weights, const TensorView& out,
                            cudaStream_t stream) = 0;
};

}  // namespace octavo::ops::cuda
