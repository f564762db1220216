#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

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

Method choose_method(const MatrixShape& shape, const WeightFormat& format, Generation generation);

class CudaMatrix : public Matrix {
 public:
  const Weights& weights() const { return weights_; }

 protected:
  CudaMatrix(const MatrixShape& shape, Method method)
      : Matrix(shape), weights_{.outputs = static_cast<int>(shape.rows), .method = method} {}

  Weights weights_;
};

/// Weights for any method but `packed`, with their scales in the layout that it reads.
class RowMajorMatrix final : public CudaMatrix {
 public:
  RowMajorMatrix(const MatrixShape& shape, device::Tensor elements, const WeightFormat& format,
                 Method method, const device::Driver& driver, Stream stream);

  InputFormat input() const override { return input_; }
  std::size_t bytes() const override;
  std::string_view kind() const override;

 private:
  device::Tensor elements_;
  device::Tensor scales_;
  InputFormat input_;
};

/// e4m3's scales × `factor`, as [stacked rows, groups].
std::vector<float> scales_by_row(const MatrixShape& shape, const WeightFormat& format,
                                 float factor);

inline const Weights& weights_of(const Matrix& matrix) {
  return static_cast<const CudaMatrix&>(matrix).weights();
}

}  // namespace octavo::ops::cuda
