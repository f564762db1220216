#pragma once

// Hopper's GEMM for few tokens, whose time is that of reading the weights.

#include <algorithm>

#include "core/host_device.h"
#include "core/integer.h"
#include "ops/cuda/gemm.h"

namespace octavo::ops::cuda::sm90 {

/// How a GEMM is shared out. A block takes one group of tokens and `tile_rows` rows of weights at a
/// time, and walks along them in steps of `step_bytes`. Where that would leave multiprocessors
/// idle, several split each row. Without experts, each `max_tokens` tokens are a group.
struct Shares {
  static constexpr int tile_rows = 128;
  static constexpr int step_bytes = 128;
  static constexpr int max_tokens = 64;

  /// The steps [begin, end) of the tile at `row`.
  struct Share {
    int group;
    int row;
    int split;
    int begin;
    int end;
  };

  static Shares of(const Gemm& gemm, int multiprocessors, int most_splits) {
    const TensorView& x = gemm.x.elements;
    const bool has_experts = gemm.groups.list != nullptr;
    const int groups =
        has_experts ? gemm.groups.max_count : static_cast<int>(ceil_div(x.shape[0], max_tokens));
    const int tiles = ceil_div(gemm.weights.outputs, tile_rows);
    const auto steps = static_cast<int>(ceil_div(x.shape[1] * size_of(x.dtype), step_bytes));
    const int splits =
        std::clamp(multiprocessors / (groups * tiles), 1, std::min(most_splits, steps));
    const int count = groups * tiles * splits;
    return {.count = count,
            .blocks = has_experts ? std::min(count, multiprocessors)
                                  : ceil_div(count, ceil_div(count, multiprocessors)),
            .inner = has_experts ? tiles : groups,
            .tiles_are_inner = has_experts,
            .splits = splits,
            .steps = steps};
  }

  OCTAVO_HOST_DEVICE Share operator[](int index) const {
    const int split = index % splits;
    const int near = index / splits % inner;
    const int far = index / splits / inner;
    return {tiles_are_inner ? far : near, (tiles_are_inner ? near : far) * tile_rows, split,
            split * steps / splits, (split + 1) * steps / splits};
  }

  int count;   ///< with experts, the most that there can be
  int blocks;  ///< each takes every `blocks`-th share
  int inner;
  /// With experts, so that the groups that do not exist come last. Otherwise the groups are, so
  /// that they read a tile at the same time.
  bool tiles_are_inner;
  int splits;
  int steps;
};

/// `out` is dense [splits, tokens, outputs], 16-bit or float32.
void multiply_streamed(const Gemm& gemm, const Shares& shares, const TensorView& out,
                       CUstream_st* stream);

}  // namespace octavo::ops::cuda::sm90
