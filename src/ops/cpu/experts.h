#pragma once

#include "ops/cpu/gemm.h"

namespace octavo::ops::cpu {

/// The three ops of a mixture of experts, as `Ops` describes them.
class ExpertOps {
 public:
  ExpertOps(GemmRunner& gemms, const RowKernels& rows, int threads)
      : gemms_(gemms), rows_(rows), threads_(threads) {}

  static ScratchNeed need(const Experts& experts, std::int64_t tokens);

  Routing route(const Experts& experts, const RoutedTokens& tokens, Scratch& scratch);
  Operand gated_linear(const Experts& experts, const Routing& routing, Activation activation,
                       Scratch& scratch);
  Result linear(const Operand& x, const Experts& experts, const Routing& routing,
                const Result& shared, Scratch& scratch);

 private:
  /// `Routing::shared_weights`.
  const float* weigh_shared(const TensorView& gate, const TensorView& x, Scratch& scratch) const;
  /// Adds to each sorted row of `sums` its expert's row of `bias`, if that is present.
  void add_bias(const TensorView& sums, const TensorView& bias, const Routing& routing) const;

  GemmRunner& gemms_;
  RowKernels rows_;
  int threads_;
};

}  // namespace octavo::ops::cpu
