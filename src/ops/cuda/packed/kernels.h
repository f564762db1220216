#pragma once

// The kernels that read packed weights, on the current device.

#include <algorithm>
#include <optional>

#include "ops/cuda/gate_rule.h"
#include "ops/cuda/shares.h"

namespace octavo::ops::cuda::packed {

constexpr int consumer_warps = 8;

/// A block's part of a GEMM. Each consumer warp has its own strips, and all tokens.
struct Tiling {
  int warp_strips;  ///< with two, the matrix needs an even number of rows
  int tokens;
  int step_bytes;  ///< of a row of weights, unless that is less than a tile

  constexpr int strips() const { return consumer_warps * warp_strips; }
  constexpr int rows() const { return strips() * strip_rows; }
  /// The columns of a step.
  constexpr int depth(Codec codec) const {
    return std::max(8 * step_bytes / bits_of(codec), tile_columns);
  }
  bool operator==(const Tiling&) const = default;
};

constexpr Tiling few_tokens = {1, 16, 128};
constexpr Tiling some_tokens = {1, 64, 64};
constexpr Tiling many_rows = {2, 64, 64};
constexpr Tiling many_tokens = {2, 128, 32};  ///< with `wgmma` alone

struct Output {
  /// Dense [splits, tokens, outputs], in x's type or float32. With a gate: [tokens, outputs / 2].
  TensorView elements = {};
  const float* bias = nullptr;  ///< optional: [experts, outputs]
  std::optional<GateRule> gate = {};
};

struct Job {
  Gemm gemm;  ///< with x gathered, if the weights need that
  Tiling tiling;
  Shares shares;
  Output output;
  int shared_bytes;  ///< that a block may take
  int least_tokens;  ///< that the cores take in place of fewer. Up to 8 are summed in another order
};

template <DType Math>
void multiply_by_mma(const Job& job, CUstream_st* stream);

/// On Hopper alone, for a layout that `suits_wgmma`, and any tiling but `few_tokens`.
template <DType Math>
void multiply_by_wgmma(const Job& job, CUstream_st* stream);

/// out = x in the order of `Stack::inputs`.
void gather_input(const Gemm& gemm, const TensorView& out, CUstream_st* stream);

/// Writes the real values of a single matrix's rows, from `first` on: a multiple of 16.
void widen_rows(const Stack& weights, int first, const TensorView& out, CUstream_st* stream);

}  // namespace octavo::ops::cuda::packed
