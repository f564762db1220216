#pragma once

#include <cmath>
#include <cstdint>

#include "core/host_device.h"

namespace octavo::ops {

/// What a row of logits makes of a target token, and how far it is from a reference row.
struct Comparison {
  float logprob;     ///< of the target
  float divergence;  ///< KL(reference ‖ row), in nats, over the whole vocabulary
  bool agrees;       ///< both rows have the same likeliest token
  bool predicts;     ///< the row's likeliest token is the target
};

/// What one pass gathers from the two rows, with each logit taken relative to its row's largest.
struct RowPair {
  int reference_top = 0;
  int top = 0;
  float reference_mass = 0;  ///< Σ exp(reference)
  float mass = 0;            ///< Σ exp(logit)
  float gap = 0;             ///< Σ exp(reference) × (reference - logit)

  OCTAVO_HOST_DEVICE Comparison conclude(const float* logits, std::int32_t target) const {
    return {.logprob = logits[target] - logits[top] - logf(mass),
            .divergence = gap / reference_mass + logf(mass / reference_mass),
            .agrees = top == reference_top,
            .predicts = top == target};
  }
};

}  // namespace octavo::ops
