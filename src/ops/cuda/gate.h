#pragma once

#include <cmath>
#include <optional>

#include "ops/ops.h"

namespace octavo::ops::cuda {

constexpr float gelu_linear = 1.5957691F;  // 2 √(2 / π)
constexpr float gelu_cubic = 0.044715F * gelu_linear;

/// Every way of gating, as g × sigmoid(linear × g + cubic × g³) × (u + shift), where g is the gate,
/// at most `limit`, and u is up, within ±`limit`.
struct Gate {
  static Gate of(Activation activation, const std::optional<ClampedSwiglu>& clamp) {
    if (clamp) return {.linear = clamp->slope, .limit = clamp->limit, .shift = 1};
    if (activation == Activation::silu) return {};
    return {.linear = gelu_linear, .cubic = gelu_cubic};
  }

  float linear = 1;
  float cubic = 0;
  float limit = INFINITY;
  float shift = -0.0F;  ///< which changes no number, not even -0
};

}  // namespace octavo::ops::cuda
