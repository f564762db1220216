#pragma once

#include "ops/cuda/cublaslt.h"
#include "ops/cuda/packed/kernels.h"
#include "ops/cuda/queue.h"
#include "ops/scratch.h"

namespace octavo::ops::cuda::packed {

/// GEMMs with packed weights. Many tokens repay a pass that widens a single matrix, a slab at a
/// time, for cuBLASLt. All else goes to our own kernel.
class PackedGemms {
 public:
  /// With `is_invariant`, nothing is widened or split, so every sum has one order.
  PackedGemms(Device device, DType dtype, const Queue& queue, CublasLt& cublas, bool is_invariant);

  /// What the calls below take from their scratch.
  ScratchNeed need(const Weights& weights, std::int64_t rows, bool is_grouped) const;

  /// `out` becomes the result's elements. If it is float32, the result is settled. `bias` is
  /// optional, and as in `Output`.
  Result multiply(const Gemm& gemm, const float* bias, const TensorView& out,
                  Scratch& scratch) const;
  /// Whether `gate` takes the shape.
  bool gates(const Gemm& gemm) const;
  void gate(const Gemm& gemm, const Output& output, const Scratch& scratch) const;

 private:
  bool has_wgmma(const Weights& weights) const;
  bool widens(const Weights& weights, std::int64_t rows, bool is_grouped) const;
  /// The most floats in the partial sums of any split GEMM.
  std::int64_t most_partials(const Weights& weights, std::int64_t rows) const;
  Job plan(const Gemm& gemm, int most_splits) const;
  /// It may take the first rows of the scratch's temporary memory.
  Operand gathered_input(const Gemm& gemm, const Scratch& scratch) const;
  void run(Job job, const Output& output, const Scratch& scratch) const;
  void widen_and_multiply(const Gemm& gemm, const TensorView& out, const Scratch& scratch) const;

  DType dtype_;
  Queue queue_;
  CublasLt& cublas_;
  int multiprocessors_;
  int shared_bytes_;  ///< that a block may take
  bool is_hopper_;
  bool is_invariant_;
};

}  // namespace octavo::ops::cuda::packed
