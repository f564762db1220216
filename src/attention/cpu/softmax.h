#pragma once

// The running softmax of a tile's rows, in base 2.

#include <algorithm>
#include <limits>

#include "attention/cpu/kernels.h"
#include "attention/cpu/product.h"
#include "device/cpu/simd_codec.h"

namespace octavo::attention::cpu {
OCTAVO_SIMD_BEGIN

/// For each row, over the keys so far: the largest score, the sum of the weights
/// 2^(score - largest), and the sum of weight × value.
class States {
 public:
  States(float* memory, int rows, int head_dim)
      : values_{memory, state_floats(head_dim)}, rows_(rows), width_(padded_dim(head_dim)) {}

  Rows values() const { return values_; }
  float& largest(int row) const { return values_[row][width_]; }
  float& sum(int row) const { return values_[row][width_ + 1]; }

  void clear() const {
    std::fill(values_[0], values_[rows_], 0.0F);
    // Finite, so that a score of -inf gets the weight 0 and not NaN.
    for (int row = 0; row < rows_; ++row) largest(row) = std::numeric_limits<float>::lowest();
  }

  /// Turns a span's scores into weights, 0 outside `seen`, and counts them in. Returns the factor
  /// by which the row's values must shrink to match.
  float weigh(int row, float* scores, KeyRange seen) const {
    using simd::Floats, simd::lanes;
    constexpr int vectors = span_keys / lanes;
    if (seen.size() < span_keys) hide_unseen(scores, seen);

    const Floats before = simd::splat(largest(row));
    Floats peak = before;
    for (int v = 0; v < vectors; ++v) peak = simd::max(simd::load(scores + v * lanes), peak);
    peak = simd::reduce<simd::max>(peak);

    Floats total = {};
    for (int v = 0; v < vectors; ++v) {
      const Floats weights = simd::exp2(simd::load(scores + v * lanes) - peak);
      simd::store(weights, scores + v * lanes);
      total += weights;
    }
    const float decay = simd::exp2(before - peak)[0];
    largest(row) = peak[0];
    sum(row) = sum(row) * decay + simd::sum_of(total);
    return decay;
  }

  /// Counts in the keys of `later`.
  void merge(const States& later) const {
    for (int row = 0; row < rows_; ++row) {
      if (later.sum(row) == 0) continue;
      const float peak = std::max(largest(row), later.largest(row));
      const simd::Floats ours = simd::exp2(simd::splat(largest(row) - peak));
      const simd::Floats theirs = simd::exp2(simd::splat(later.largest(row) - peak));
      for (int d = 0; d < width_; d += simd::lanes) {
        const simd::Floats added = simd::load(later.values_[row] + d) * theirs;
        simd::store(simd::fma(simd::load(values_[row] + d), ours, added), values_[row] + d);
      }
      largest(row) = peak;
      sum(row) = sum(row) * ours[0] + later.sum(row) * theirs[0];
    }
  }

 private:
  static void hide_unseen(float* scores, KeyRange seen) {
    for (int first = 0; first < span_keys; first += simd::lanes) {
      // As unsigned, the keys before the range lie past it too.
      const auto place = reinterpret_cast<simd::Words>(simd::lane_indices() + (first - seen.begin));
      const auto count = static_cast<unsigned>(seen.size());
      simd::store(place < count ? simd::load(scores + first) : simd::splat(-simd::infinity),
                  scores + first);
    }
  }

  Rows values_;
  int rows_;
  int width_;
};

OCTAVO_SIMD_END
}  // namespace octavo::attention::cpu
