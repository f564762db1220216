#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/cuda/packed/layout.h"
#include "ops/narrow.h"

namespace octavo::ops::cuda::packed {

/// Where a row's groups of columns go, so that each span lies within one group. Usually they stay
/// where they are. If they are out of order, or cut off a multiple of 16, each is padded to whole
/// spans, and the input has to be gathered to match.
struct Columns {
  /// `all` has one for each expert, or one for all, and so do the tables.
  static Columns of(std::span<const ColumnGroups> all, Codec codec, bool has_zero_points);

  int count = 0;
  int span_shift = 0;
  std::vector<std::int32_t> groups = {};  ///< for each span
  // For each column, or -1 for padding. They are empty if the columns stay where they are.
  std::vector<std::int32_t> codes = {};   ///< its place in the stored row
  std::vector<std::int32_t> inputs = {};  ///< the input's column
};

}  // namespace octavo::ops::cuda::packed
