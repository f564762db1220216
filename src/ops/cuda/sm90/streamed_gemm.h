#pragma once

// Hopper's GEMM for few tokens, whose time is that of reading the weights.

#include <algorithm>

#include "core/host_device.h"
#include "core/integer.h"
#include "ops/cuda/gemm.h"
#include "ops/ops.h"

namespace octavo::ops::cuda::sm90 {

/// How a GEMM is shared out. A block takes one group of tokens and `tile_rows` rows of weights at a
/// time, and walks along them in steps of `step_bytes`. Where that would leave multiprocessors
/// idle, several split each row (split-K). Without experts, each `height` tokens are a group. In a
/// gated GEMM, a tile of the gate and its tile of up rows count as one.
struct Shares {
  static constexpr int tile_rows = 128;
  static constexpr int step_bytes = 128;
  static constexpr int max_tokens = 64;  ///< in a group
  /// The most for a block that rounds its own input. All of that must fit its ring.
  static constexpr int max_rounding_tokens = 16;
  static constexpr int max_rounding_steps = 12;

  /// The steps [begin, end) of the tile at `row`.
  struct Share {
    int group;
    int row;
    int split;
    int begin;
    int end;
  };

  static Shares of(const Gemm& gemm, int outputs, int multiprocessors, int most_splits) {
    const TensorView& x = gemm.x.elements;
    const bool has_experts = gemm.groups.list != nullptr;
    const auto tokens = static_cast<int>(x.shape[0]);
    const int height = std::min(tokens, has_experts ? gemm.groups.max_rows : max_tokens);
    const int groups = has_experts ? gemm.groups.max_count : ceil_div(tokens, height);
    const int tiles = ceil_div(outputs, tile_rows);
    const auto steps = static_cast<int>(ceil_div(x.shape[1] * size_of(x.dtype), step_bytes));
    const int splits =
        std::clamp(multiprocessors / (groups * tiles), 1, std::min(most_splits, steps));
    const int count = groups * tiles * splits;
    return {.count = count,
            .blocks = has_experts ? std::min(count, multiprocessors)
                                  : ceil_div(count, ceil_div(count, multiprocessors)),
            .inner = Divisor(has_experts ? tiles : groups),
            .tiles_are_inner = has_experts,
            .splits = Divisor(splits),
            .steps = steps,
            .height = height};
  }

  OCTAVO_HOST_DEVICE Share operator[](int index) const {
    const int tile = splits.quotient(index);
    const int near = inner.remainder(tile);
    const int far = inner.quotient(tile);
    const int split = splits.remainder(index);
    return {.group = tiles_are_inner ? far : near,
            .row = (tiles_are_inner ? near : far) * tile_rows,
            .split = split,
            .begin = splits.quotient(split * steps),
            .end = splits.quotient((split + 1) * steps)};
  }

  int count;   ///< with experts, the most that there can be
  int blocks;  ///< each takes every `blocks`-th share
  Divisor inner;
  /// With experts, tiles vary fastest, so that the groups that do not exist come last. Without,
  /// groups do, so that their blocks read a tile of weights at the same time.
  bool tiles_are_inner;
  Divisor splits;
  int steps;
  int height;  ///< the most tokens in a group
};

/// `out` is dense [splits, tokens, outputs], 16-bit or float32.
void multiply_streamed(const Gemm& gemm, const Shares& shares, const TensorView& out,
                       CUstream_st* stream);

/// out = activation(gate) × up, without splits. `out` is not rounded by row.
void gate_streamed(const Gemm& gemm, const Shares& shares, Activation activation,
                   const Operand& out, CUstream_st* stream);

}  // namespace octavo::ops::cuda::sm90
