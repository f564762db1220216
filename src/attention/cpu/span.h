#pragma once

// Finds a span of keys in the paged cache and widens it to floats.

#include <algorithm>
#include <cstdint>

#include "attention/cpu/kernels.h"
#include "attention/cpu/product.h"
#include "device/cpu/simd_codec.h"

namespace octavo::attention::cpu {
OCTAVO_SIMD_BEGIN

/// The part of `keys` that lies in the `count` keys from `first` on, counted from `first`.
inline KeyRange clip(KeyRange keys, int first, int count) {
  return {std::max(keys.begin, first) - first, std::min(keys.end, first + count) - first};
}

/// Those of the `span_keys` keys from position `first` on that a tile reads.
struct Span {
  int first;
  KeyRange keys;  ///< counted from `first`
  /// Where each key starts in K, and its value in V. The places outside `keys` repeat one inside,
  /// so whole vectors of keys can be read without touching a slot that no row sees.
  std::int64_t offsets[span_keys];

  void locate(const Tile& tile, const TensorView& pool, int position) {
    first = position;
    keys = clip(tile.keys(), first, span_keys);
    if (keys.size() == 0) return;
    const auto page_size = static_cast<int>(pool.shape[1]);
    const std::int32_t* page = tile.pages + (first + keys.begin) / page_size;
    int slot = (first + keys.begin) % page_size;
    for (int key = keys.begin; key < keys.end; ++page, slot = 0) {
      const std::int64_t start = *page * pool.strides[0] + tile.kv_head * pool.strides[2];
      const int end = std::min(keys.end, key + std::min(page_size - slot, span_keys));
      for (; key < end; ++key, ++slot) offsets[key] = start + slot * pool.strides[1];
    }
    std::fill(offsets, offsets + keys.begin, offsets[keys.begin]);
    std::fill(offsets + keys.end, offsets + span_keys, offsets[keys.begin]);
  }
};

/// Pages are scattered, so the hardware cannot guess what is read next.
template <class Stored>
[[gnu::always_inline]] inline void prefetch_head(const Stored* head, int head_dim) {
  constexpr int line = device::cache_line_bytes / sizeof(Stored);
  for (int d = 0; d < head_dim; d += line) __builtin_prefetch(head + d, 0, 2);
}

/// Writes [head_dim, span_keys], so that each key has a lane. Fetches the span's values meanwhile.
template <class Stored>
void widen_keys(const KvCache& cache, const Span& span, Rows out) {
  using simd::lanes;
  const auto head_dim = static_cast<int>(cache.k.shape[3]);
  const auto* keys = cache.k.as<const Stored>();
  const auto* values = cache.v.as<const Stored>();
  for (int key = span.keys.begin / lanes * lanes; key < span.keys.end; key += lanes) {
    const std::int64_t* offsets = span.offsets + key;
    for (int i = 0; i < lanes; ++i) prefetch_head(values + offsets[i], head_dim);
    for (int d = 0; d < head_dim; d += lanes) {
      simd::Floats square[lanes];
      if (d + lanes <= head_dim) {
        OCTAVO_UNROLL
        for (int i = 0; i < lanes; ++i) square[i] = simd::load(keys + offsets[i] + d);
      } else {
        for (int i = 0; i < lanes; ++i) square[i] = simd::load(keys + offsets[i] + d, head_dim - d);
      }
      simd::transpose(square);
      OCTAVO_UNROLL
      for (int i = 0; i < lanes; ++i) simd::store(square[i], out[d + i] + key);
    }
  }
}

/// Writes [span_keys, head_dim]. Fetches the keys of `next` meanwhile.
template <class Stored>
void widen_values(const KvCache& cache, const Span& span, const Span& next, Rows out) {
  const auto head_dim = static_cast<int>(cache.v.shape[3]);
  const auto* keys = cache.k.as<const Stored>();
  const auto* values = cache.v.as<const Stored>();
  const KeyRange range = span.keys;
  const bool has_next = next.keys.size() > 0;
  for (int key = range.begin; key < range.end; ++key) {
    if (has_next) prefetch_head(keys + next.offsets[key], head_dim);
    const Stored* value = values + span.offsets[key];
    for (int d = 0; d < head_dim; d += simd::lanes) {
      simd::store(simd::load(value + d, head_dim - d), out[key] + d);
    }
  }
}

OCTAVO_SIMD_END
}  // namespace octavo::attention::cpu
