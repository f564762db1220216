#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "octavo/tensor.h"

namespace octavo::device::cuda {

/// Adds arrays up in float32, from the first to the last. A target may be one of the terms.
struct OrderedSum {
  static constexpr int most_arrays = 16;

  const void* terms[most_arrays] = {};
  void* targets[most_arrays] = {};
  int term_count = 0;
  int target_count = 0;
  DType dtype = DType::f32;
  // The elements that are summed. Both are multiples of 8.
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// On the current device.
void queue_sum(const OrderedSum& sum, cudaStream_t stream);

}  // namespace octavo::device::cuda
