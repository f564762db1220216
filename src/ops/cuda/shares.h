#pragma once

#include <algorithm>

#include "core/host_device.h"
#include "core/integer.h"
#include "ops/cuda/gemm.h"

namespace octavo::ops::cuda {

/// How a GEMM is shared out among persistent blocks. A block takes one group of tokens and one tile
/// of rows of weights at a time, and walks along them in steps. Where that would leave
/// multiprocessors idle, several split each row (split-K). Without experts, each `height` tokens
/// are a group.
struct Shares {
  /// What a kernel cuts the weights into.
  struct Cut {
    int rows;  ///< of each matrix
    int tile_rows;
    int steps;       ///< along a row
    int max_tokens;  ///< in a group, without experts
  };

  /// The steps [begin, end) of the tile at `row`.
  struct Share {
    int group;
    int row;
    int split;
    int begin;
    int end;
  };

  static Shares of(const Gemm& gemm, const Cut& cut, int multiprocessors, int most_splits) {
    const bool has_experts = gemm.groups.list != nullptr;
    const auto tokens = static_cast<int>(gemm.x.rows());
    const int height = std::min(tokens, has_experts ? gemm.groups.max_rows : cut.max_tokens);
    const int groups = has_experts ? gemm.groups.max_count : ceil_div(tokens, height);
    const int tiles = ceil_div(cut.rows, cut.tile_rows);
    const int splits =
        std::clamp(multiprocessors / (groups * tiles), 1, std::min(most_splits, cut.steps));
    const int count = groups * tiles * splits;
    return {.count = count,
            .blocks = has_experts ? std::min(count, multiprocessors)
                                  : ceil_div(count, ceil_div(count, multiprocessors)),
            .inner = Divisor(has_experts ? tiles : groups),
            .tiles_are_inner = has_experts,
            .splits = Divisor(splits),
            .tile_rows = cut.tile_rows,
            .steps = cut.steps,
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
  int tile_rows;
  int steps;
  int height;  ///< the most tokens in a group
};

}  // namespace octavo::ops::cuda
