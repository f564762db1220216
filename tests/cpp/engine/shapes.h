#pragma once

// What published models ask of the cache.

#include <vector>

#include "model/cache_layout.h"

namespace octavo::engine {

using Needs = std::vector<model::CacheNeed>;

inline model::KvNeed kv_need(int kv_heads, int head_dim, int window = 0) {
  return {.heads = kv_heads,
          .kv_heads = {0, kv_heads},
          .all_kv_heads = kv_heads,
          .head_dim = head_dim,
          .window = window};
}

/// Every `period`-th layer is `rare`, and the others are `common`.
inline Needs alternate(int layers, int period, const model::CacheNeed& common,
                       const model::CacheNeed& rare) {
  Needs needs(layers, common);
  for (int layer = period - 1; layer < layers; layer += period) needs[layer] = rare;
  return needs;
}

inline Needs gemma4_26b() { return alternate(30, 6, kv_need(8, 256, 1024), kv_need(2, 512)); }

/// A float32 state of 32 heads, and the 16-bit tail of a convolution over 8,192 channels.
inline Needs qwen35_35b() {
  return alternate(40, 4, model::StateNeed{32 * 128 * 128 * 4 + 3 * 8192 * 2}, kv_need(2, 256));
}

inline model::CacheLayout lay_out(const Needs& needs, int max_length = 1 << 17) {
  return {needs, std::vector<model::CacheFormat>(needs.size(), {DType::bf16}), 16, max_length};
}

}  // namespace octavo::engine
