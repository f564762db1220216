#pragma once

// Finds a span of keys in the paged cache and reads it as floats.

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

/// Reads a span's keys or values. Pages are scattered, so the hardware cannot guess what is read
/// next: each load also fetches the same place in the span that follows.
template <class Stored>
struct SpanReader {
  const Stored* pool;
  const std::int64_t* offsets;
  const std::int64_t* next_offsets;

  SpanReader from(int key) const { return {pool, offsets + key, next_offsets + key}; }

  [[gnu::always_inline]] simd::Floats load(int key, int d) const {
    __builtin_prefetch(pool + d + next_offsets[key], 0, 2);
    return simd::load(pool + d + offsets[key]);
  }

  simd::Floats load_short(int key, int d, int head_dim) const {
    return simd::load_short(pool + d + offsets[key], head_dim - d);
  }

  /// Element i of `square` becomes channel d + i of the keys from `key` on, one key a lane.
  [[gnu::always_inline]] void load_transposed(int key, int d, int head_dim,
                                              simd::Floats (&square)[simd::lanes]) const {
    if (d + simd::lanes <= head_dim) [[likely]] {
      OCTAVO_UNROLL
      for (int i = 0; i < simd::lanes; ++i) square[i] = load(key + i, d);
    } else {
      OCTAVO_UNROLL
      for (int i = 0; i < simd::lanes; ++i) square[i] = load_short(key + i, d, head_dim);
    }
    simd::transpose(square);
  }
};

/// Writes [head_dim, span_keys].
template <class Stored>
void widen_keys(SpanReader<Stored> reader, KeyRange keys, int head_dim, float* out) {
  using simd::lanes;
  for (int key = keys.begin / lanes * lanes; key < keys.end; key += lanes) {
    for (int d = 0; d < head_dim; d += lanes) {
      simd::Floats square[lanes];
      reader.load_transposed(key, d, head_dim, square);
      OCTAVO_UNROLL
      for (int i = 0; i < lanes; ++i) simd::store(square[i], out + (d + i) * span_keys + key);
    }
  }
}

/// Writes [span_keys, head_dim].
template <class Stored>
void widen_values(SpanReader<Stored> reader, KeyRange keys, int head_dim, Rows out) {
  for (int key = keys.begin; key < keys.end; ++key) {
    int d = 0;
    for (; d + simd::lanes <= head_dim; d += simd::lanes)
      simd::store(reader.load(key, d), out[key] + d);
    if (d < head_dim) simd::store(reader.load_short(key, d, head_dim), out[key] + d);
  }
}

/// scores = queries × keys for a few rows, with the keys never leaving the registers. The sums run
/// in the same order as those of `multiply`.
template <class Stored>
void score_directly(Rows queries, int rows, SpanReader<Stored> reader, KeyRange keys, int head_dim,
                    Rows scores) {
  using simd::lanes;
  for (int key = keys.begin / lanes * lanes; key < keys.end; key += lanes) {
    for (int d = 0; d < head_dim; d += lanes) {
      simd::Floats square[lanes];
      reader.load_transposed(key, d, head_dim, square);
      for (int row = 0; row < rows; ++row) {
        const float* query = queries[row] + d;
        simd::Floats sum = d == 0 ? simd::Floats{} : scores.load(row, key);
        OCTAVO_UNROLL
        for (int i = 0; i < lanes; ++i) sum = simd::fma(simd::splat(query[i]), square[i], sum);
        simd::store(sum, scores[row] + key);
      }
    }
  }
}

OCTAVO_SIMD_END
}  // namespace octavo::attention::cpu
