#pragma once

// The attention kernel for every GPU from sm_80 on: two blocks of four warps a multiprocessor,
// each walking its own list of narrow and wide tiles.

#include "attention/cuda/kernel.h"
#include "attention/cuda/narrow_tile.cuh"
#include "attention/cuda/sm80/wide_tile.cuh"

namespace octavo::attention::cuda::sm80 {

/// Slices of 128 channels keep one stage of the four rings within 32 KiB.
template <DType Format, int HeadDim, Scoring Kind>
using Narrow = NarrowTile<Format, HeadDim, Kind, ceil_div(HeadDim, 128)>;

template <DType Format, int HeadDim, Scoring Kind>
union Shared {
  typename Narrow<Format, HeadDim, Kind>::Shared narrow;
  typename WideTile<Format, HeadDim, Kind>::Shared wide;
};

template <DType Format, int HeadDim, Scoring Kind>
__global__ void __launch_bounds__(group_threads, 2) attend(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Format, HeadDim, Kind>*>(memory);
  const PendingPiece narrow = open_queue(params, 0);
  const PendingPiece wide = open_queue(params, 1);
  for_each_task(params, narrow, [&](const Task& task) {
    Narrow<Format, HeadDim, Kind>::compute(task, shared.narrow);
  });
  for_each_task(params, wide, [&](const Task& task) {
    WideTile<Format, HeadDim, Kind>::compute(task, shared.wide);
  });
}

template <DType Format, int HeadDim, Scoring Kind>
Kernel describe() {
  constexpr std::size_t shared_bytes = sizeof(Shared<Format, HeadDim, Kind>);
  static_assert(shared_bytes <= 99 << 10, "all that sm_86 and sm_89 give a block");
  static_assert(shared_bytes <= 81 << 10, "two blocks share an A100's multiprocessor");
  return {.family = "mma.sync",
          .entry = reinterpret_cast<const void*>(attend<Format, HeadDim, Kind>),
          .threads = group_threads,
          .shared_bytes = shared_bytes,
          .head_dim = HeadDim,
          .narrow = narrow_cost<Narrow<Format, HeadDim, Kind>>(h100.mma_narrow),
          .wide = wide_cost<WideTile<Format, HeadDim, Kind>>(h100.mma_wide)};
}

template <DType Format, Scoring Kind>
Kernel kernel_for(int head_dim) {
  if (head_dim <= 64) return describe<Format, 64, Kind>();
  if (head_dim <= 128) return describe<Format, 128, Kind>();
  return describe<Format, 256, Kind>();
}

}  // namespace octavo::attention::cuda::sm80
