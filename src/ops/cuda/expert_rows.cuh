#pragma once

#include "ops/cuda/gemm.h"

namespace octavo::ops::cuda {

/// The expert that a sorted row goes to, or -1 for a row between groups. Without groups it is 0.
__device__ __forceinline__ int expert_of_row(const Groups& groups, int row) {
  if (groups.list == nullptr) return 0;
  for (int begin = 0, end = *groups.count; begin < end;) {
    const int middle = (begin + end) / 2;
    const RowGroup group = groups.list[middle];
    if (row < group.first_row) {
      end = middle;
    } else if (row >= group.first_row + group.rows) {
      begin = middle + 1;
    } else {
      return group.expert;
    }
  }
  return -1;
}

}  // namespace octavo::ops::cuda
