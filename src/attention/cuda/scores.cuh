#pragma once

// What happens to a step's products before the softmax, at the edges of the mask or under options.
// A thread's keys are `Run` neighbours in every eight, from `first_key`.

#include <cmath>

#include "attention/cuda/layout.h"
#include "attention/cuda/task.cuh"

namespace octavo::attention::cuda {

/// Bit k says whether the piece's row may see the thread's k-th key, by causality and the window.
template <int Run>
__device__ __forceinline__ std::uint32_t seen_by(const Task& task, int row, int first_key) {
  const KeyRange visible = task.visible(row);
  return columns_before<Run>(visible.end - first_key) &
         ~columns_before<Run>(visible.begin - first_key);
}

/// Caps and biases a row's products, which `scale` takes to scores in base 2. Returns those of the
/// keys in `seen` that the custom mask shows too.
template <int Run, int Keys>
__device__ __forceinline__ std::uint32_t apply_options(float (&products)[Keys], float scale,
                                                       std::uint32_t seen, const Task& task,
                                                       int row, int first_key) {
  const ScoreOptions& options = task.params.scores;
  const Task::Place place = task.place(row);
  const auto offset_of = [](int k) { return k / Run * 8 + k % Run; };
  const float per_nat = __fdividef(log2_e, scale);
  if (options.soft_cap > 0) {
    const float cap = fminf(fmaxf(options.soft_cap * per_nat, 0x1p-100F), 0x1p100F);
    const float inverse = __fdividef(1, cap);
#pragma unroll
    for (float& product : products) product = cap * tanhf(product * inverse);
  }
  if (options.alibi_slopes != nullptr) {
    const float slope = options.alibi_slopes[place.head] * per_nat;
    const auto ahead = static_cast<float>(task.position(row) - first_key);
#pragma unroll
    for (int k = 0; k < Keys; ++k) products[k] -= slope * fabsf(ahead - offset_of(k));
  }
  if (options.table.data != nullptr && place.exists) {
#pragma unroll 2
    for (int k = 0; k < Keys; ++k) {
      if (!options.table.shows(place.token, task.piece.first_position, first_key + offset_of(k))) {
        seen &= ~(1U << k);
      }
    }
  }
  return seen;
}

/// For a step outside the task's `plain_keys`. `row_of(r)` is the piece's row behind the thread's
/// r-th.
template <Scoring Kind, int Run, int Rows, int Keys, class RowOf>
__device__ __forceinline__ void shape_scores(float (&products)[Rows][Keys],
                                             const float (&scales)[Rows], const Task& task,
                                             RowOf row_of, int first_key) {
  static_assert(Keys <= 32);
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    std::uint32_t seen = seen_by<Run>(task, row_of(r), first_key);
    if constexpr (Kind == Scoring::general) {
      seen = apply_options<Run>(products[r], scales[r], seen, task, row_of(r), first_key);
    }
#pragma unroll
    for (int k = 0; k < Keys; ++k) {
      if ((seen & 1U << k) == 0) products[r][k] = -INFINITY;
    }
  }
}

}  // namespace octavo::attention::cuda
