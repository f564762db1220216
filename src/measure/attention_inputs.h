#pragma once

#include <cstdint>
#include <vector>

#include "device/tensor.h"
#include "measure/measure_attention.h"

namespace octavo::measure {

/// The arrays that an `attention::Batch` points into.
struct PageTable {
  std::vector<std::int32_t> query_offsets = {0};
  std::vector<std::int32_t> kv_lengths = {};
  std::vector<std::int32_t> page_offsets = {0};
  std::vector<std::int32_t> page_ids = {};

  attention::Batch batch() const { return {query_offsets, kv_lengths, page_offsets, page_ids}; }
  /// Limits that admit this batch: the defaults, unless it needs more.
  attention::Limits limits() const;
};

/// A workload's seeded inputs, in host memory.
struct AttentionInputs {
  explicit AttentionInputs(const AttentionWorkload& workload);

  PageTable table;
  device::Tensor q;     ///< BF16 [tokens, heads, head_dim]
  device::Tensor pool;  ///< [2, pages, slots, kv_heads, head_dim]: K, then V
};

inline KvCache cache_in(const TensorView& pool) {
  return {.k = pool.select(0, 0), .v = pool.select(0, 1)};
}

}  // namespace octavo::measure
