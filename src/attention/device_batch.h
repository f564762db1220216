#pragma once

// What the host does with a `DeviceBatch`.

#include <cstdint>
#include <string>
#include <vector>

#include "attention/batch_view.h"
#include "octavo/attention.h"

namespace octavo::attention {

/// Checks all that can be known without reading the arrays, and throws `InvalidArgument`.
BatchView view_of(const DeviceBatch& batch, const CacheSpec& spec, const Options& options);

/// The message for a fault.
std::string describe(const Fault& fault, const CacheSpec& spec);

/// A view of host memory, copied into a `Batch`'s arrays. It has no requests if it is malformed.
struct GatheredBatch {
  explicit GatheredBatch(const BatchView& view);

  Batch batch() const { return {query_offsets, kv_lengths, page_offsets, page_ids}; }

  Fault fault = {};
  std::vector<std::int32_t> query_offsets = {0};
  std::vector<std::int32_t> kv_lengths;
  std::vector<std::int32_t> page_offsets = {0};
  std::vector<std::int32_t> page_ids;  ///< 0 behind a window
};

}  // namespace octavo::attention
