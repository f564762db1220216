#pragma once

#include <memory>
#include <optional>

#include "ops/cuda/cublaslt.h"
#include "ops/cuda/hopper_gemms.h"
#include "ops/cuda/packed/gemms.h"

namespace octavo::ops::cuda {

/// Gives each GEMM to the fastest kernel that this GPU has for it.
class Gemms {
 public:
  /// On the current device, which must be `driver`'s. `dtype` is that of activations. With
  /// `is_invariant`, a row's bits do not depend on the others, unless it is left to cuBLASLt: that
  /// is so for weights that are not packed, on any GPU but Hopper.
  Gemms(const device::Driver& driver, DType dtype, const Queue& queue, bool is_invariant);

  /// What any call below takes from its scratch.
  ScratchNeed need(const Weights& weights, std::int64_t rows, bool is_grouped) const;

  /// `out` becomes the result's elements. If x is plain, it may be float32, and the result is
  /// settled.
  Result multiply(const Gemm& gemm, const TensorView& out, Scratch& scratch);
  /// Whether `linear` takes `Gemm::unrounded` for this shape.
  bool rounds(const Gemm& gemm) const { return may_use_hopper(gemm) && hopper_->rounds(gemm); }
  /// With groups, the bias of these two is [experts, outputs], and the result is settled.
  Result linear(const Gemm& gemm, const Epilogue& epilogue, Scratch& scratch);
  void gated_linear(const Gemm& gemm, const Epilogue& epilogue,
                    const std::optional<ClampedSwiglu>& clamp, const Operand& out,
                    Scratch& scratch);

 private:
  void multiply_in_library(const LibraryGemm& gemm);
  bool may_use_hopper(const Gemm& gemm) const;

  DType dtype_;
  Queue queue_;
  CublasLt cublas_;
  packed::PackedGemms packed_;
  std::unique_ptr<HopperGemms> hopper_;  ///< null on other GPUs
};

}  // namespace octavo::ops::cuda
