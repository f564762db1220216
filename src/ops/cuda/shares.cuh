#pragma once

#include <climits>

#include "device/cuda/early_start.cuh"
#include "ops/cuda/block.cuh"
#include "ops/cuda/shares.h"

namespace octavo::ops::cuda {

__device__ __forceinline__ RowGroup group_at(const Gemm& gemm, const Shares& shares, int index) {
  if (gemm.groups.list == nullptr) {
    const int token = index * shares.height;
    return {0, token, min(shares.height, static_cast<int>(gemm.x.rows()) - token)};
  }
  return bits_as<RowGroup>(__ldcg(reinterpret_cast<const int4*>(gemm.groups.list + index)));
}

/// Calls `visit(share, group)` for each of the block's shares. If the groups are new, it waits for
/// them, with the first share worked out. Each share's group is asked for a share ahead, since the
/// answer takes a microsecond while memory is busy.
template <class Visit>
__device__ __forceinline__ void for_each_share(const Gemm& gemm, const Shares& shares,
                                               Visit visit) {
  const Groups& groups = gemm.groups;
  int index = static_cast<int>(blockIdx.x);
  Shares::Share next = shares[index];
  next.group = pinned(next.group);
  if (groups.are_new) {
    await_previous_kernel();
    release_next_kernel();
  }
  RowGroup next_group = group_at(gemm, shares, next.group);
  const int count = groups.list == nullptr ? INT_MAX : __ldcg(groups.count);
  while (index < shares.count && next.group < count) {
    const Shares::Share share = next;
    const RowGroup group = next_group;
    index += shares.blocks;
    if (index < shares.count) {
      next = shares[index];
      next_group = group_at(gemm, shares, next.group);
    }
    visit(share, group);
  }
}

}  // namespace octavo::ops::cuda
