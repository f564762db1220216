#pragma once

// Attention over a share of the keys, and how such shares are merged.

#include <cmath>

#include "attention/cuda/params.h"
#include "device/cuda/ptx.cuh"

namespace octavo::attention::cuda {

/// Attention over some of a row's keys, for `Count` fours of its channels.
template <int Count>
struct State {
  float4 means[Count];
  float log_sum;  ///< base 2

  __device__ __forceinline__ static State empty() { return {{}, -INFINITY}; }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (float4& mean : means) {
      mean = {mean.x * factor, mean.y * factor, mean.z * factor, mean.w * factor};
    }
  }

  /// That of the lane `distance` away. The whole warp must call it.
  __device__ __forceinline__ State across(int distance) const {
    const auto other = [&](float own) { return __shfl_xor_sync(all_lanes, own, distance); };
    State state{{}, other(log_sum)};
#pragma unroll
    for (int i = 0; i < Count; ++i)
      state.means[i] = {other(means[i].x), other(means[i].y), other(means[i].z), other(means[i].w)};
    return state;
  }

  /// Counts in one more key, whose value is 0.
  __device__ __forceinline__ void add_sink(float score) {
    if (score == -INFINITY) return;
    const float peak = fmaxf(log_sum, score);
    const float own = fast_exp2(log_sum - peak);
    const float total = own + fast_exp2(score - peak);
    scale(__fdividef(own, total));
    log_sum = peak + __log2f(total);
  }
};

/// Folds states into one, in the order given.
template <int Count>
class Merger {
 public:
  template <int Batch>
  __device__ __forceinline__ void add(const State<Count> (&states)[Batch]) {
    float peak = peak_;
#pragma unroll
    for (const auto& state : states) peak = fmaxf(peak, state.log_sum);
    const float fade = fast_exp2(peak_ - peak);
    peak_ = peak;
    total_ *= fade;
    sums_.scale(fade);
#pragma unroll
    for (const auto& state : states) {
      const float weight = fast_exp2(state.log_sum - peak);
      total_ += weight;
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const float4 mean = state.means[i];
        float4& sum = sums_.means[i];
        sum = {fmaf(weight, mean.x, sum.x), fmaf(weight, mean.y, sum.y),
               fmaf(weight, mean.z, sum.z), fmaf(weight, mean.w, sum.w)};
      }
    }
  }

  __device__ __forceinline__ State<Count> finish() {
    sums_.scale(total_ == 0 ? 0 : __fdividef(1, total_));
    sums_.log_sum = peak_ + __log2f(total_);
    return sums_;
  }

 private:
  State<Count> sums_ = State<Count>::empty();
  float total_ = 0;
  float peak_ = -3e38F;
};

/// Two states as one. An empty one leaves the other's bits as they are.
template <int Count>
__device__ __forceinline__ State<Count> fold(const State<Count>& first,
                                             const State<Count>& second) {
  Merger<Count> merger;
  merger.add({first, second});
  return merger.finish();
}

}  // namespace octavo::attention::cuda
