#pragma once

#include "ops/cpu/gemm.h"

namespace octavo::ops::cpu {

/// The three ops of a mixture of experts, as `Ops` describes them.
class ExpertOps {
 public:
  ExpertOps(GemmRunner& gemms, const RowKernels& rows, int threads)
      : gemms_(gemms), rows_(rows), threads_(threads) {}

  static ScratchNeed need(const Experts& experts, std::int64_t tokens);

  /// After the tokens' norm.
  Routing route(const Experts& experts, const RoutedTokens& tokens, const TensorView& router_input,
                Scratch& scratch);
  Operand gated_linear(const Experts& experts, const Routing& routing, Activation activation,
                       Scratch& scratch);
  Result linear(const Operand& x, const Experts& experts, const Routing& routing,
                const Result& shared, Scratch& scratch);

 private:
  /// What multiplies the shared expert's output for a token.
  float shared_weight(const Experts& experts, const Routing& routing, std::int64_t token) const;
  /// Adds to each sorted row of `sums` its expert's row of `bias`, if that is present.
  void add_bias(const TensorView& sums, const TensorView& bias, const Routing& routing) const;

  GemmRunner& gemms_;
  RowKernels rows_;
  int threads_;
};

}  // namespace octavo::ops::cpu
