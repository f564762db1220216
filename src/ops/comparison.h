#pragma once

#include <cmath>
#include <cstdint>

#include "core/host_device.h"
#include "octavo/tensor.h"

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

// The two halves of `compare`.
void compare_on_cpu(const TensorView& reference, const TensorView& logits,
                    const TensorView& targets, Comparison* out);
void compare_on_cuda(const TensorView& reference, const TensorView& logits,
                     const TensorView& targets, Comparison* out, Stream stream);

/// Compares float32 `logits` [rows, vocabulary] with `reference`, which is like it. `targets` is
/// int32 [rows], and `out` a device array with one entry a row.
inline void compare(const TensorView& reference, const TensorView& logits,
                    const TensorView& targets, Comparison* out, Stream stream) {
  if (logits.device.is_cuda()) return compare_on_cuda(reference, logits, targets, out, stream);
  compare_on_cpu(reference, logits, targets, out);
}

}  // namespace octavo::ops
