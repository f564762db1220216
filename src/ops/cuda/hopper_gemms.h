#pragma once

#include <memory>
#include <optional>

#include "ops/cuda/gemm.h"
#include "ops/cuda/queue.h"
#include "ops/ops.h"

namespace octavo::ops::cuda {

/// Octavo's own GEMMs for Hopper, for any weights but packed ones. They decline the shapes at
/// which cuBLASLt is faster, but `multiply` never declines groups.
class HopperGemms {
 public:
  /// Whether the library was built for sm_90a.
  static bool are_built();
  /// Unless `library_scales_blocks`, `multiply` never declines block scales either.
  static std::unique_ptr<HopperGemms> make(Device device, const Queue& queue,
                                           bool library_scales_blocks);
  /// Its `multiply` declines nothing, and a row's bits do not depend on the others.
  static std::unique_ptr<HopperGemms> make_invariant(Device device, const Queue& queue);

  virtual ~HopperGemms() = default;

  /// What `multiply` takes from its scratch.
  virtual ScratchNeed need() const = 0;
  /// `out` becomes the result's elements. If it is float32, the result is settled.
  virtual std::optional<Result> multiply(const Gemm& gemm, const TensorView& out,
                                         Scratch& scratch) const = 0;
  /// Whether `multiply` takes `Gemm::unrounded` for this shape, with a 16-bit output.
  virtual bool rounds(const Gemm& gemm) const = 0;
  /// residual += the GEMM. Returns whether it took the shape.
  virtual bool add(const Gemm& gemm, const TensorView& residual) const = 0;
  /// Whether `gate` takes the shape, where its output will be rounded so.
  virtual bool gates(const Gemm& gemm, Rounding rounding) const = 0;
  /// Whether `gate` itself rounds its output so.
  virtual bool gates_into(Rounding rounding) const = 0;
  /// As `Ops::gated_linear`.
  virtual void gate(const Gemm& gemm, Activation activation, const Operand& out) const = 0;
};

}  // namespace octavo::ops::cuda
