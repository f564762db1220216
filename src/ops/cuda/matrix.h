#pragma once

#include <cstdint>
#include <string_view>

#include "device/tensor.h"
#include "ops/ops.h"

namespace octavo::ops::cuda {

/// What a GPU can do with FP8 weights.
enum class Generation : std::uint8_t {
  ampere,  ///< widen them
  ada,     ///< also multiply them as they are, if each row has one scale
  hopper,  ///< and if each block has
};

/// The newest that `device` allows, or an older one that OCTAVO_CUDA_FP8 names.
Generation choose_generation(Device device);

enum class Method : std::uint8_t {
  plain,         ///< 16-bit weights
  widened,       ///< by our own kernel, for 16-bit input
  scaled_later,  ///< an FP8 product of the bare codes, whose sums then get both sides' scales
  block_scaled,  ///< an FP8 product that applies them itself
};

/// Row-major weights, with their scales in the layout that their method reads.
struct CudaMatrix final : Matrix {
  explicit CudaMatrix(device::Tensor wide);
  CudaMatrix(device::Tensor codes, const Fp8Format& format, Generation generation,
             const device::Driver& driver, Stream stream);

  std::size_t bytes() const override;
  std::string_view kind() const override;
  void precede(const Matrix& other) override {
    next = static_cast<const CudaMatrix&>(other).elements;
  }

  /// For `widened`: the distance between a row's scales, or 0 if it has one.
  std::int64_t group_stride() const { return scales.shape[0] > 1 ? scales.shape[1] : 0; }
  /// For `scaled_later`: a power of two that keeps any sum of products of codes within FP16.
  /// `scales` undo it.
  float damping() const;

  device::Tensor elements;
  Method method = Method::plain;
  /// [groups, rows], but for `block_scaled` as `Product::block_scales`.
  device::Tensor scales;
  Rounding rounding = Rounding::none;
  float input_scale = 1;
  device::Tensor next;  ///< the elements of the matrix that it precedes, if any
};

}  // namespace octavo::ops::cuda
