#pragma once

#include <cublasLt.h>

#include <cstdint>
#include <map>
#include <memory>
#include <type_traits>

#include "device/tensor.h"

namespace octavo::ops::cuda {

/// out = factor × x × weightsᵀ. `x` and `weights` are dense, and have one type.
struct LibraryGemm {
  TensorView x;
  TensorView weights;
  TensorView out;
  float factor = 1;
  // Optional, for e4m3 where `scales_blocks`: the scales of the weights' blocks, [blocks of rows,
  // groups padded to a multiple of 4], and those of the groups of x, [groups, rows].
  const float* block_scales = nullptr;
  const float* group_scales = nullptr;
};

/// GEMMs through cuBLASLt. The library is opened here and not linked, so that Octavo
/// loads on machines without it.
class CublasLt {
 public:
  /// On the current device, which must be `driver`'s.
  explicit CublasLt(const device::Driver& driver);

  /// Whether this version of the library takes block scales, as it does on Hopper from 12.9 on.
  bool scales_blocks() const;
  void multiply(const LibraryGemm& gemm, cudaStream_t stream);

 private:
  struct Api;

  template <class Handle>
  using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

  /// What the choice of an algorithm depends on.
  struct Problem {
    std::int64_t rows;
    std::int64_t columns;
    std::int64_t depth;
    std::int64_t out_stride;
    DType input;
    DType output;
    bool has_blocks;
    std::uint32_t alignment;  ///< of all three pointers, in bytes

    // NOLINTNEXTLINE(modernize-use-nullptr): it misreads the comparison with 0 that this implies
    friend auto operator<=>(const Problem&, const Problem&) = default;
  };

  struct Solution {
    Owned<cublasLtMatmulDesc_t> operation;
    Owned<cublasLtMatrixLayout_t> weights;
    Owned<cublasLtMatrixLayout_t> x;
    Owned<cublasLtMatrixLayout_t> out;
    cublasLtMatmulAlgo_t algorithm;
  };

  Owned<cublasLtMatmulDesc_t> describe(const LibraryGemm& gemm) const;
  void point_at_scales(cublasLtMatmulDesc_t operation, const LibraryGemm& gemm) const;
  Solution solve(const Problem& problem, const LibraryGemm& gemm) const;

  std::shared_ptr<const Api> api_;
  Owned<cublasLtHandle_t> handle_;
  device::Tensor workspace_;
  std::map<Problem, Solution> solutions_;
};

}  // namespace octavo::ops::cuda
