#pragma once

#include <cstdint>
#include <string_view>

#include "device/tensor.h"
#include "ops/cuda/gemm.h"
#include "ops/matrix.h"

namespace octavo::ops::cuda {

/// What a GPU can do with FP8 weights.
enum class Generation : std::uint8_t {
  ampere,  ///< widen them
  ada,     ///< also multiply a single matrix as it is, if each row has one scale
  hopper,  ///< and stacks too, and if each block has one
};

/// The newest that `device` and this build allow, or an older one that OCTAVO_CUDA_FP8 names.
Generation choose_generation(Device device);

/// Row-major weights, with their scales in the layout that their method reads.
class CudaMatrix final : public Matrix {
 public:
  CudaMatrix(const MatrixShape& shape, device::Tensor elements, const WeightFormat& format,
             Generation generation, const device::Driver& driver, Stream stream);

  InputFormat input() const override { return input_; }
  std::size_t bytes() const override;
  std::string_view kind() const override;

  const Weights& weights() const { return weights_; }

 private:
  device::Tensor elements_;
  device::Tensor scales_;
  Weights weights_;
  InputFormat input_;
};

inline const Weights& weights_of(const Matrix& matrix) {
  return static_cast<const CudaMatrix&>(matrix).weights();
}

}  // namespace octavo::ops::cuda
