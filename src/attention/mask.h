#pragma once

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

}  // namespace octavo::attention
