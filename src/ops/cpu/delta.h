#pragma once

// The gated delta rule on the CPU. It takes tokens one at a time, since the chunked form that suits
// tensor cores would make a token's bits depend on where its chunk begins.

#include <cstdint>

#include "ops/cpu/kernels.h"

namespace octavo::ops::cpu {

/// One request of a call.
struct DeltaChunk {
  std::int64_t first_row;
  int count;
  const float* before;  ///< its block, or null for zeros
  float* after;
  // As in `DeltaRequests`.
  int drafts;
  int accepted;
};

struct DeltaKernels {
  static constexpr device::Isa widest_isa = device::Isa::avx512;

  /// Writes a token's q, k and v to `out`, as the state meets them. `inputs` has a row for each
  /// tap, which is null where it is zeros.
  void (*convolve)(const DeltaRule& args, const float* const* inputs, float* out);
  /// Takes a value head through a chunk, and writes its qᵀS to `args.out`. `qkv` has the rows that
  /// `convolve` wrote.
  void (*recur)(const DeltaRule& args, const TensorView& qkv, const DeltaChunk& chunk, int head);
};

/// `Ops::delta_rule`.
class DeltaOps {
 public:
  DeltaOps(device::Isa isa, const RowKernels& rows, int threads)
      : kernels_(device::kernels_for<DeltaKernels>(isa)), rows_(rows), threads_(threads) {}

  static ScratchNeed need(const DeltaShape& shape, std::int64_t tokens);
  void run(const DeltaRule& args, Scratch& scratch) const;

 private:
  /// Fills `qkv`, and clears the rows of `args.out` that belong to no request.
  void convolve(const DeltaRule& args, const TensorView& qkv, Scratch& scratch) const;
  /// The norm and the gate of a value head's rows of `args.out`.
  void finish_head(const DeltaRule& args, const DeltaChunk& chunk, int head) const;

  DeltaKernels kernels_;
  RowKernels rows_;
  int threads_;
};

}  // namespace octavo::ops::cpu
