#pragma once

// The attention kernel for every GPU from sm_80 on: two blocks of four warps a multiprocessor,
// each walking its own list of narrow and wide tiles.

#include <cstddef>

#include "attention/cuda/kernel.h"
#include "attention/cuda/narrow_tile.cuh"
#include "attention/cuda/sm80/budget.h"
#include "attention/cuda/sm80/wide_tile.cuh"

namespace octavo::attention::cuda::sm80 {

/// Slices of 128 channels keep one stage of the four rings within 32 KiB.
template <DType Format, int HeadDim, Scoring Kind>
using SlicedNarrowTile = NarrowTile<Format, HeadDim, Kind, ceil_div(HeadDim, 128)>;

template <DType Format, int HeadDim, Scoring Kind>
union Shared {
  typename SlicedNarrowTile<Format, HeadDim, Kind>::Shared narrow;
  typename WideTile<Format, HeadDim, Kind>::Shared wide;
};

template <DType Format, int HeadDim, Scoring Kind>
__global__ void __launch_bounds__(group_threads, 2) attend(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Format, HeadDim, Kind>*>(memory);
  const PendingPiece narrow = open_queue(params, 0);
  const PendingPiece wide = open_queue(params, 1);
  for_each_task(params, narrow, [&](const Task& task) {
    SlicedNarrowTile<Format, HeadDim, Kind>::compute(task, shared.narrow);
  });
  for (SegmentQueue<Kind> queue(params, wide); queue.segment().rows > 0; queue.advance()) {
    queue.look_ahead();
    WideTile<Format, HeadDim, Kind>::compute(Task::of(params, queue.segment()), queue, shared.wide);
  }
}

template <DType Format, int HeadDim, Scoring Kind>
Kernel describe(std::size_t multiprocessor_bytes) {
  using Narrow = SlicedNarrowTile<Format, HeadDim, Kind>;
  using Wide = WideTile<Format, HeadDim, Kind>;
  constexpr Footprint narrow = {.ring_offset = offsetof(typename Narrow::Shared, rings),
                                .stage_bytes = Narrow::warps * sizeof(typename Narrow::Stage),
                                .most_stages = Narrow::stages,
                                .overlay_bytes = sizeof(Narrow::Shared::results)};
  constexpr Footprint wide = {.ring_offset = offsetof(typename Wide::Shared, ring),
                              .stage_bytes = sizeof(typename Wide::Stage),
                              .most_stages = Wide::stages};
  static_assert(narrow.bytes(Narrow::stages) == sizeof(typename Narrow::Shared) &&
                    wide.bytes(Wide::stages) == sizeof(typename Wide::Shared),
                "the rings come last");
  static_assert(Wide::stages / 2 == 1, "a wide tile runs with all its stages or with one");

  constexpr Budget small = choose_budget(narrow, wide, small_multiprocessor_bytes);
  static_assert(small.blocks * (small.shared_bytes + reserved_bytes) <= small_multiprocessor_bytes);
  constexpr bool huge = Wide::row_bytes > 512;  // one stage and the queries take 64 KiB
  static_assert(small.blocks == (huge ? 1 : 2));
  constexpr Budget a100 = choose_budget(narrow, wide, a100_multiprocessor_bytes);
  static_assert(a100.blocks == 2 && a100.narrow_stages == Narrow::stages);
  static_assert(a100.wide_stages == (huge ? 1 : Wide::stages));

  const Budget budget = choose_budget(narrow, wide, multiprocessor_bytes);
  return {.family = "mma.sync",
          .entry = reinterpret_cast<const void*>(attend<Format, HeadDim, Kind>),
          .threads = group_threads,
          .shared_bytes = budget.shared_bytes,
          .blocks = budget.blocks,
          .stages = {.narrow = budget.narrow_stages, .wide = budget.wide_stages},
          .head_dim = HeadDim,
          .narrow = narrow_cost<Narrow>(narrow_speed(budget.narrow_stages * narrow.stage_bytes)),
          .wide = wide_cost<Wide>(wide_speed(Wide::slices))};
}

template <DType Format, Scoring Kind>
Kernel kernel_for(int head_dim, std::size_t multiprocessor_bytes) {
  if (head_dim <= 64) return describe<Format, 64, Kind>(multiprocessor_bytes);
  if (head_dim <= 128) return describe<Format, 128, Kind>(multiprocessor_bytes);
  if (head_dim <= 256) return describe<Format, 256, Kind>(multiprocessor_bytes);
  return describe<Format, 512, Kind>(multiprocessor_bytes);
}

}  // namespace octavo::attention::cuda::sm80
