#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace octavo::attention {

/// The keys [begin, end) of a request. Empty if end <= begin.
struct KeyRange {
  int begin = 0;
  int end = 0;

  OCTAVO_HOST_DEVICE constexpr int size() const { return end > begin ? end - begin : 0; }
  OCTAVO_HOST_DEVICE constexpr bool contains(int key) const { return key >= begin && key < end; }
};

/// Which keys a query token may see.
struct Mask {
  bool causal = true;
  int window = 0;

  /// `position` is negative for the first tokens of a query that is longer than its keys.
  OCTAVO_HOST_DEVICE constexpr KeyRange visible(int position, int kv_length) const {
    return {.begin = window > 0 && position >= window ? position - window + 1 : 0,
            .end = causal ? position + 1 : kv_length};
  }
};

/// `RunOptions::mask` as a kernel reads it. It only ever narrows what `Mask` leaves.
struct MaskTable {
  const std::uint8_t* data = nullptr;  ///< null without a custom mask
  std::int64_t token_stride = 0;
  std::int64_t column_stride = 0;
  int columns = 0;
  bool is_tree = false;

  /// The key of column 0, in a request whose first query token stands at `first_position`. The
  /// table hides no key before it.
  OCTAVO_HOST_DEVICE constexpr int first_key(int first_position) const {
    return is_tree ? first_position : 0;
  }

  /// `token` is a row of q. A graph may be replayed under a plan that needs more columns than its
  /// table has: those are hidden.
  OCTAVO_HOST_DEVICE constexpr bool shows(int token, int first_position, int key) const {
    const int column = key - first_key(first_position);
    return column < 0 ||
           (column < columns && data[token * token_stride + column * column_stride] != 0);
  }
};

}  // namespace octavo::attention
