#pragma once

// Passes over a row of logits. None of them sorts.

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "device/cpu/simd_codec.h"

namespace octavo::ops::cpu {
OCTAVO_SIMD_BEGIN

constexpr float lowest_logit = std::numeric_limits<float>::lowest();

struct Logits {
  const float* data;
  int size;

  /// The vector that starts at `token`, with -inf past the end.
  simd::Floats at(int token) const {
    return simd::load(data + token, size - token, -simd::infinity);
  }
};

/// The largest logit, where NaN counts as +inf.
inline float peak_of(Logits logits) {
  simd::Floats peak = simd::splat(-simd::infinity);
  for (int i = 0; i < logits.size; i += simd::lanes) {
    peak = simd::max(peak, simd::min(logits.at(i), simd::splat(simd::infinity)));
  }
  return simd::max_of(peak);
}

/// The first token from `token` on whose logit reaches `floor`, or the row's size.
inline int find_at_least(Logits logits, float floor, int token = 0) {
  for (; token < logits.size; token += simd::lanes) {
    const unsigned found = simd::at_least(logits.at(token), simd::splat(floor));
    if (found != 0) return std::min(token + std::countr_zero(found), logits.size);
  }
  return logits.size;
}

inline float just_above(float logit) { return std::nextafter(logit, simd::infinity); }

/// Weighs every token alike.
struct Count {
  simd::Floats operator()(simd::Floats /*logits*/) const { return simd::splat(1); }
};

/// Weighs a token by its probability, relative to the likeliest.
struct Likelihood {
  float peak;
  float coldness;  ///< 1 / temperature

  simd::Floats exponent(simd::Floats logits) const { return (logits - peak) * coldness; }
  simd::Floats operator()(simd::Floats logits) const {
    return simd::exp2(exponent(logits) * simd::log2_e);
  }
};

/// The total weight of the logits that reach the finite `floor`.
template <class Weight>
double weight_from(Logits logits, float floor, Weight weight) {
  constexpr int batch = 64 * simd::lanes;  // short enough to be summed in float
  double total = 0;
  for (int start = 0; start < logits.size; start += batch) {
    simd::Floats sum = {};
    for (int i = start; i < std::min(start + batch, logits.size); i += simd::lanes) {
      const simd::Floats x = logits.at(i);
      sum += x >= floor ? weight(x) : simd::Floats{};
    }
    total += simd::sum_of(sum);
  }
  return total;
}

/// Some of a row's logits, without their tokens.
struct Candidates {
  Logits logits;
  float least;
  float most;
};

/// Copies the logits in the finite range [least, most] to `target`, which may be where they are.
inline Candidates keep_between(Logits logits, float least, float most, float* target) {
  int count = 0;
  for (int i = 0; i < logits.size; i += simd::lanes) {
    const simd::Floats x = logits.at(i);
    const unsigned kept =
        simd::at_least(x, simd::splat(least)) & simd::at_least(simd::splat(most), x);
    count += simd::compress(x, kept, target + count);
  }
  simd::Floats low = simd::splat(most);
  for (int i = 0; i < count; i += simd::lanes) {
    low = simd::min(low, simd::load(target + i, count - i, most));
  }
  return {.logits = {target, count}, .least = simd::min_of(low), .most = peak_of({target, count})};
}

/// The largest logit such that those from it up weigh at least `wanted`; if there is none, the
/// least that reaches `floor`. Halves the range of values until one is left, and keeps in `scratch`
/// only what lies within it, so most passes are short.
template <class Weight>
float find_cutoff(Logits logits, float floor, float peak, Weight weight, double wanted,
                  float* scratch) {
  Candidates left = keep_between(logits, floor, peak, scratch);
  while (left.least < left.most) {
    const float middle =
        std::clamp(left.least / 2 + left.most / 2, just_above(left.least), left.most);
    const double upper = weight_from(left.logits, middle, weight);
    if (upper >= wanted) {
      left = keep_between(left.logits, middle, left.most, scratch);
    } else {
      wanted -= upper;
      left = keep_between(left.logits, left.least, std::nextafter(middle, lowest_logit), scratch);
    }
  }
  return left.most;
}

OCTAVO_SIMD_END
}  // namespace octavo::ops::cpu
