#pragma once

// Both activations are x × sigmoid(a function of x).

#include "ops/cuda/gate_rule.h"

namespace octavo::ops::cuda {

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

__device__ __forceinline__ float activate(float linear, float cubic, float x) {
  return __fdividef(x, 1 + __expf(-x * fmaf(cubic * x, x, linear)));
}

__device__ __forceinline__ float activate(Activation activation, float x) {
  const bool is_silu = activation == Activation::silu;
  return activate(is_silu ? 1 : gelu_linear, is_silu ? 0 : gelu_cubic, x);
}

/// NaN stays NaN.
__device__ __forceinline__ float apply(const GateRule& rule, float gate, float up) {
  gate = gate > rule.limit ? rule.limit : gate;
  up = fabsf(up) > rule.limit ? copysignf(rule.limit, up) : up;
  return (up + rule.shift) * activate(rule.linear, rule.cubic, gate);
}

/// By way of tanh, which takes one special function where the usual form takes two. It errs by at
/// most |x| / 4096, which is less than rounding x to 16 bits may move it.
template <Activation Kind>
__device__ __forceinline__ float activate_roughly(float x) {
  const float half = x / 2;
  const float argument =
      Kind == Activation::silu ? half : half * fmaf(gelu_cubic * x, x, gelu_linear);
  float slope;
  asm("tanh.approx.f32 %0, %1;" : "=f"(slope) : "f"(argument));
  return fmaf(half, slope, half);
}

}  // namespace octavo::ops::cuda
