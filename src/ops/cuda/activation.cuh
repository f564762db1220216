#pragma once

#include "ops/ops.h"

namespace octavo::ops::cuda {

/// Both activations are x × sigmoid(x × (linear + cubic × x²)).
class ActivationCurve {
 public:
  explicit ActivationCurve(Activation activation)
      : linear_(activation == Activation::silu ? 1 : 1.5957691F),  // 2 √(2 / π)
        cubic_(activation == Activation::silu ? 0 : 0.044715F * linear_) {}

  __device__ __forceinline__ float operator()(float x) const {
    return __fdividef(x, 1 + __expf(-x * fmaf(cubic_ * x, x, linear_)));
  }

  /// By way of tanh, which takes one special function where the usual form takes two. It errs by at
  /// most |x| / 4096, which is less than rounding x to 16 bits may move it.
  __device__ __forceinline__ float approximate(float x) const {
    const float half = x / 2;
    float slope;
    asm("tanh.approx.f32 %0, %1;" : "=f"(slope) : "f"(half * fmaf(cubic_ * x, x, linear_)));
    return fmaf(half, slope, half);
  }

 private:
  float linear_;
  float cubic_;
};

}  // namespace octavo::ops::cuda
