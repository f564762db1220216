#pragma once

// What may happen to a row's scores before its softmax: a soft cap, ALiBi and a custom mask.

#include <algorithm>
#include <cstdlib>

#include "attention/cpu/kernels.h"
#include "device/cpu/simd_codec.h"

namespace octavo::attention::cpu {
OCTAVO_SIMD_BEGIN

/// Near 0, the exponential's form would lose the digits that a large cap multiplies.
inline simd::Floats tanh_of(simd::Floats x) {
  const simd::Floats square = x * x;
  const simd::Floats series =
      x + x * square * (-1.0F / 3 + square * (2.0F / 15 - square * (17.0F / 315)));
  return square < 0.03F ? series : 1 - 2 / (simd::exp2(x * (2 * simd::log2_e)) + 1);
}

/// `scores` are one row's, in base 2, for the span that starts at `first_key`. Only those in `seen`
/// count.
inline void adjust_scores(const Tile& tile, int row, const MaskTable& mask, int first_key,
                          KeyRange seen, float* scores) {
  if (tile.soft_cap > 0) {
    for (int key = 0; key < span_keys; key += simd::lanes) {
      const simd::Floats ratio = simd::load(scores + key) / simd::log2_e / tile.soft_cap;
      simd::store(tanh_of(ratio) * tile.soft_cap * simd::log2_e, scores + key);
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
