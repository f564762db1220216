#pragma once

// A warp chooses one token's experts. Each lane holds `PerLane` neighbouring experts.

#include "ops/cuda/block.cuh"
#include "ops/routing.h"

namespace octavo::ops::cuda {

struct Choice {
  int expert;  ///< or -1
  float weight;
};

/// Logits past the last expert are -inf.
template <int PerLane>
__device__ __forceinline__ void find_scores(Scoring scoring, const float (&logits)[PerLane],
                                            float (&scores)[PerLane]) {
  if (scoring == Scoring::sigmoid) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) scores[i] = 1 / (1 + __expf(-logits[i]));
    return;
  }
  float peak = logits[0];
#pragma unroll
  for (const float logit : logits) peak = max(peak, logit);
  peak = reduce_lanes(peak, Max{});
  float total = 0;
#pragma unroll
  for (int i = 0; i < PerLane; ++i) total += scores[i] = __expf(logits[i] - peak);
  const float inverse = __fdividef(1, reduce_lanes(total, Sum{}));
#pragma unroll
  for (float& score : scores) score *= inverse;
}

/// Lane j gets the j-th choice, and the lanes from `top_k` on get none. `shared` is the warp's own.
template <int PerLane>
__device__ __forceinline__ Choice choose_experts(const RoutingRule& rule, int experts,
                                                 const float* row, const float* bias,
                                                 Choice* shared) {
  float logits[PerLane];
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const int expert = lane_index() * PerLane + i;
    logits[i] = expert < experts ? row[expert] : -INFINITY;
  }
  float scores[PerLane];
  find_scores(rule.scoring, logits, scores);
  unsigned keys[PerLane];  // above 0 until an expert is taken
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const int expert = lane_index() * PerLane + i;
    keys[i] =
        expert >= experts ? 0 : order_key(bias == nullptr ? logits[i] : scores[i] + bias[expert]);
  }

  for (int j = 0; j < rule.top_k; ++j) {
    unsigned best = 0;
#pragma unroll
    for (const unsigned key : keys) best = max(best, key);
    const unsigned leaders = __ballot_sync(all_lanes, best == __reduce_max_sync(all_lanes, best));
    bool takes = (leaders & -leaders) == 1U << lane_index();
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      if (takes && keys[i] == best) {
        shared[j] = {lane_index() * PerLane + i, scores[i]};
        keys[i] = 0;
        takes = false;
      }
    }
  }
  __syncwarp();  // the choices are written
  Choice own = lane_index() < rule.top_k ? shared[lane_index()] : Choice{-1, 0};
  const float total = reduce_lanes(own.weight, Sum{}, max_top_k) + 1e-20F;  // sigmoids can all be 0
  own.weight *= rule.renormalizes ? __fdividef(rule.factor, total) : rule.factor;
  return own;
}

}  // namespace octavo::ops::cuda
