#pragma once

// What may happen to a row's scores before its softmax: a soft cap, ALiBi and a custom mask.

#include <algorithm>
#include <cstdlib>

#include "attention/cpu/kernels.h"
#include "device/cpu/simd_codec.h"

namespace octavo::attention::cpu {
OCTAVO_SIMD_BEGIN

/// `scores` are one row's, in base 2, for the span that starts at `first_key`. Only those in `seen`
/// count.
inline void adjust_scores(const Tile& tile, int row, const MaskTable& mask, int first_key,
                          KeyRange seen, float* scores) {
  if (tile.soft_cap > 0) {
    for (int key = 0; key < span_keys; key += simd::lanes) {
      const simd::Floats ratio = simd::load(scores + key) / simd::log2_e / tile.soft_cap;
      simd::store(simd::tanh(ratio) * tile.soft_cap * simd::log2_e, scores + key);
    }
  }
  if (tile.alibi_slopes != nullptr) {
    const float slope = tile.alibi_slopes[tile.head(row)] * simd::log2_e;
    const int position = tile.position(row) - first_key;
    for (int key = 0; key < span_keys; ++key) {
      scores[key] -= slope * static_cast<float>(std::abs(position - key));
    }
  }
  if (mask.data != nullptr) {
    const int token = tile.token(row);
    const int first = std::max(seen.begin, mask.first_key(tile.first_position) - first_key);
    for (int key = first; key < seen.end; ++key) {
      if (!mask.shows(token, tile.first_position, first_key + key)) scores[key] = -simd::infinity;
    }
  }
}

OCTAVO_SIMD_END
}  // namespace octavo::attention::cpu
