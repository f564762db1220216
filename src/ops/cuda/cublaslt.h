#pragma once

#include <cublasLt.h>

#include <cstdint>
#include <map>
#include <memory>
#include <type_traits>

#include "device/tensor.h"

namespace octavo::ops::cuda {

/// Matrix products through cuBLASLt. The library is opened here and not linked, so that Octavo
/// loads on machines without it.
class CublasLt {
 public:
  /// On the current device, which must be `driver`'s.
  explicit CublasLt(const device::Driver& driver);

  /// out = x × weightsᵀ, summed in float32. All three are dense.
  void multiply(const TensorView& x, const TensorView& weights, const TensorView& out,
                cudaStream_t stream);

 private:
  struct Api;

  template <class Handle>
  using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

  /// What the choice of an algorithm depends on.
  struct Problem {
    std::int64_t rows;
    std::int64_t columns;
    std::int64_t depth;
    DType input;
    DType output;
    std::uint32_t alignment;  ///< of all three pointers, in bytes

    // NOLINTNEXTLINE(modernize-use-nullptr): it misreads the comparison with 0 that this implies
    friend auto operator<=>(const Problem&, const Problem&) = default;
  };

  struct Solution {
    Owned<cublasLtMatrixLayout_t> weights;
    Owned<cublasLtMatrixLayout_t> x;
    Owned<cublasLtMatrixLayout_t> out;
    cublasLtMatmulAlgo_t algorithm;
  };

  Solution solve(const Problem& problem) const;

  std::shared_ptr<const Api> api_;
  Owned<cublasLtHandle_t> handle_;
  Owned<cublasLtMatmulDesc_t> operation_;
  device::Tensor workspace_;
  std::map<Problem, Solution> solutions_;
};

}  // namespace octavo::ops::cuda
