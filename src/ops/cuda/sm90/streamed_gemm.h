#pragma once

// Hopper's GEMM for few tokens, whose time is that of reading the weights.

#include "ops/cuda/shares.h"
#include "ops/ops.h"

namespace octavo::ops::cuda::sm90 {

/// The sizes that the kernel works in. In a gated GEMM, a tile of the gate and its tile of up rows
/// count as one.
struct Streamed {
  static constexpr int tile_rows = 128;
  static constexpr int step_bytes = 128;
  static constexpr int max_tokens = 64;  ///< in a group
  /// The most for a block that rounds its own input. All of that must fit its ring.
  static constexpr int max_rounding_tokens = 16;
  static constexpr int max_rounding_steps = 12;

  /// Without a gate, `rows` may be half a tile's. The second consumer then has no work.
  static Shares shares(const Gemm& gemm, int outputs, int multiprocessors, int most_splits,
                       int rows = tile_rows) {
    const TensorView& x = gemm.x.elements;
    const auto steps = static_cast<int>(ceil_div(x.shape[1] * size_of(x.dtype), step_bytes));
    return Shares::of(gemm, {outputs, rows, steps, max_tokens}, multiprocessors, most_splits);
  }
};

/// `out` is dense [splits, tokens, outputs], 16-bit or float32.
void multiply_streamed(const Gemm& gemm, const Shares& shares, const TensorView& out,
                       CUstream_st* stream);

struct StreamedGate {
  Activation activation = Activation::silu;
  bool is_rough = false;  ///< it is computed as the tiled GEMM's is
};

/// out = activation(gate) × up, without splits. `out` is not rounded by row.
void gate_streamed(const Gemm& gemm, const Shares& shares, StreamedGate gate, const Operand& out,
                   CUstream_st* stream);

}  // namespace octavo::ops::cuda::sm90
