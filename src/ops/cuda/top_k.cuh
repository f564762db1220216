#pragma once

#include "ops/cuda/block.cuh"
#include "ops/cuda/route.h"

namespace octavo::ops::cuda {

/// A warp chooses one token's experts. Each lane holds `PerLane` neighbouring ones. The step waits
/// for this one warp, so the usual rules find no score until the choices are made.
template <int PerLane>
class Chooser {
 public:
  /// It need not have waited.
  __device__ __forceinline__ explicit Chooser(const Route& route)
      : rule_(route.rule),
        factors_(route.expert_factors),
        first_(lane_index() * PerLane),
        count_(route.experts - first_),
        has_bias_(route.choice_bias != nullptr) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i)
      bias_[i] = has_bias_ && i < count_ ? route.choice_bias[first_ + i] : 0;
    if (factors_ != nullptr && count_ > 0) prefetch_to_l1(factors_ + first_);
  }

  /// Fills `chosen`, in shared memory. Lane j gets the j-th choice, and lanes from `top_k` on get
  /// -1.
  __device__ __forceinline__ int choose(const float* logits, int* chosen) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) logits_[i] = i < count_ ? logits[first_ + i] : -INFINITY;
    unsigned keys[PerLane];  // above 0 until an expert is taken
#pragma unroll
    for (int i = 0; i < PerLane; ++i) keys[i] = i < count_ ? order_key(logits_[i]) : 0;
    if (has_bias_) {
      const Scores scores = find_scores(true);
#pragma unroll
      for (int i = 0; i < PerLane; ++i)
        keys[i] = i < count_ ? order_key(scores.of(logits_[i]) + bias_[i]) : 0;
    }
    for (int j = 0; j < rule_.top_k; ++j) take_best(keys, chosen + j);
    __syncwarp();  // the choices are written
    return lane_index() < rule_.top_k ? chosen[lane_index()] : -1;
  }

  /// Afterwards, the weight of each lane's choice.
  __device__ __forceinline__ float weigh(const float* logits, int expert) const {
    const float logit = logits[max(expert, 0)];
    const float factor = rule_.factor * (factors_ == nullptr ? 1 : factors_[max(expert, 0)]);
    const Scores scores = find_scores(!rule_.renormalizes);
    const float score = expert < 0 ? 0 : scores.of(logit);
    if (!rule_.renormalizes) return score * factor;
    const float total = reduce_lanes(score, Sum{}, max_top_k) + 1e-20F;  // sigmoids can all be 0
    return score * __fdividef(factor, total);
  }

 private:
  struct Scores {
    __device__ __forceinline__ float of(float logit) const {
      return is_softmax ? __expf(logit - peak) * factor : __fdividef(1, 1 + __expf(-logit));
    }

    bool is_softmax;
    float peak = 0;
    float factor = 1;
  };

  /// Unless it `divides`, a softmax's scores are right up to a common factor.
  __device__ __forceinline__ Scores find_scores(bool divides) const {
    Scores scores{rule_.scoring == Scoring::softmax};
    if (!scores.is_softmax) return scores;
    float peak = logits_[0];
#pragma unroll
    for (const float logit : logits_) peak = max(peak, logit);
    scores.peak = from_order_key(__reduce_max_sync(all_lanes, order_key(peak)));
    if (!divides) return scores;
    float total = 0;
#pragma unroll
    for (const float logit : logits_) total += scores.of(logit);
    scores.factor = __fdividef(1, reduce_lanes(total, Sum{}));
    return scores;
  }

  __device__ __forceinline__ void take_best(unsigned (&keys)[PerLane], int* choice) const {
    unsigned best = 0;
#pragma unroll
    for (const unsigned key : keys) best = max(best, key);
    const unsigned top = __reduce_max_sync(all_lanes, best);
    int place = PerLane - 1;
#pragma unroll
    for (int i = PerLane - 2; i >= 0; --i) place = keys[i] == best ? i : place;
    const unsigned leaders = __ballot_sync(all_lanes, best == top);
    place = (leaders & -leaders) == own_bit_ ? place : -1;
#pragma unroll
    for (int i = 0; i < PerLane; ++i) keys[i] = place == i ? 0 : keys[i];
    if (place >= 0) *choice = first_ + place;
  }

  const RoutingRule rule_;
  const float* const factors_;  ///< optional, for each expert
  const int first_;
  const int count_;  ///< of the experts from `first_` on
  const bool has_bias_;
  const unsigned own_bit_ = 1U << held_lane_index();
  float bias_[PerLane];
  float logits_[PerLane];
};

}  // namespace octavo::ops::cuda
