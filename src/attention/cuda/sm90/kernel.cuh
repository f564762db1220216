#pragma once

// The attention kernel for Hopper: one block of three warpgroups a multiprocessor. They first walk
// a queue of narrow tiles each, and then join, as a producer and two consumers, for the wide ones.

#include "attention/cuda/kernel.h"
#include "attention/cuda/narrow_tile.cuh"
#include "attention/cuda/sm90/consumer.cuh"
#include "attention/cuda/sm90/medium_tile.cuh"
#include "attention/cuda/sm90/producer.cuh"
#include "device/cuda/early_start.cuh"

namespace octavo::attention::cuda::sm90 {

constexpr int groups = 1 + consumers;
constexpr int registers_at_launch = 168;

/// What a narrow queue holds over an FP8 cache with heads of up to 128. Other caches take twice as
/// long to read for each score, so there a wide tile keeps up with memory.
template <DType Format, int HeadDim, Scoring Kind>
struct NarrowOrMedium {
  using Narrow = NarrowTile<Format, HeadDim, Kind>;
  using Medium = MediumTile<Format, HeadDim, Kind>;
  static_assert(Narrow::key_step == Medium::key_step);

  union Shared {
    typename Narrow::Shared narrow;
    typename Medium::Shared medium;
  };

  /// Between other kernels, a tile takes microseconds longer if its instructions lie past the
  /// kernel's first 64 KiB or so. The compiler puts an `else` first and ignores `[[likely]]`, so
  /// this order gives that room to the loops of decodes and of drafts.
  __device__ __forceinline__ static void compute(const Task& task, Shared& shared) {
    if (task.piece.rows > 8) {
      if (task.piece.rows <= Narrow::rows) {
        Narrow::template attend<2>(task, shared.narrow);
      } else {
        Medium::attend(task, shared.medium);
      }
    } else {
      Narrow::template attend<1>(task, shared.narrow);
    }
    // Either tile is done with its memory, so the narrow one's word serves both.
    finish_narrow_task<HeadDim, Medium::rows, Kind>(task, shared.narrow.merge_shares);
  }
};

template <class Few, class Wide>
union Shared {
  typename Few::Shared narrow[groups];
  typename Wide::Shared wide;
};

/// As few as will do, and the producer gets the rest. It has little slack in a step, so a spill or
/// a worse order of its instructions slows a whole chunk.
template <class Wide>
__host__ __device__ constexpr int consumer_registers() {
  if (Wide::head_dim > 128 || Wide::fp8_sums) return 216;
  return Wide::scoring == Scoring::general ? 208 : 200;
}

/// `Few` computes the tiles in the narrow queues.
template <class Few, class Wide>
__global__ void __launch_bounds__(groups* group_threads, 1)
    attend(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte aligned_memory[];
  auto& shared = *reinterpret_cast<Shared<Few, Wide>*>(aligned_memory);
  const int group = group_index();

  // The plan was whole before the previous kernel began, so it can be read while that one ends.
  // So can the cache, into L2: what that kernel still writes arrives there too. Each tile waits
  // for that kernel itself, once it has looked up its first pages.
  release_next_kernel();
  const PendingPiece narrow = open_queue(params, group);
  const Piece first_wide = open_queue(params, groups).get();
  const Piece first = narrow.get().rows > 0 || group > 0 ? narrow.get() : first_wide;
  if (first.rows > 0) prefetch_first_keys<Wide::row_bytes, Wide::scoring>(Task::of(params, first));
  // Idle blocks make room for the next kernel's. The first stays, or this one might end too soon.
  if (narrow.get().rows + first_wide.rows == 0 && blockIdx.x + blockIdx.y > 0) return;

  for_each_task(
      params, narrow, [&](const Task& task) __attribute__((always_inline)) {
        Few::compute(task, shared.narrow[group]);
      });
  if (first_wide.rows == 0) return await_previous_kernel();  // it may have had no tile to do so
  // Read again, since the narrow tiles leave it no register.
  const PendingPiece wide = open_queue(params, groups);

  __syncthreads();  // every warpgroup has left the narrow tiles' memory
  if (threadIdx.x == 0) {
    shared.wide.key_barriers.initialise();
    shared.wide.value_barriers.initialise();
  }
  __syncthreads();  // the barriers exist

  // By way of a shuffle, or the assembler works the address out anew at every barrier.
  auto& memory = *static_cast<typename Wide::Shared*>(
      __cvta_shared_to_generic(__shfl_sync(all_lanes, shared_address(&shared.wide), 0)));
  if (group == 0) {
    shrink_registers<groups * registers_at_launch - consumers * consumer_registers<Wide>()>();
    Producer<Wide> producer(memory);
    for_each_task(params, wide, [&](const Task& task) { producer.feed(task); });
    producer.drain();
  } else {
    grow_registers<consumer_registers<Wide>()>();
    Consumer<Wide>(memory, group - 1).compute(params, wide);
  }
}

template <DType Format, int HeadDim, Math Mode, Scoring Kind>
Kernel describe() {
  constexpr bool has_medium = size_of(Format) == 1 && HeadDim <= 128;
  using Narrow = NarrowTile<Format, HeadDim, Kind>;
  using Few = std::conditional_t<has_medium, NarrowOrMedium<Format, HeadDim, Kind>, Narrow>;
  using Wide = WideTile<Format, HeadDim, Mode, Kind>;
  static_assert(sizeof(Shared<Few, Wide>) <= 227 << 10, "all that Hopper gives a block");
  constexpr Speed wide_speed = Wide::fp8_sums ? h100.wgmma_fp8
                               : Wide::fast   ? h100.wgmma_fp8_scores
                                              : h100.wgmma_wide;
  return {.family = "wgmma",
          .entry = reinterpret_cast<const void*>(attend<Few, Wide>),
          .threads = groups * group_threads,
          .shared_bytes = sizeof(Shared<Few, Wide>),
          .blocks = 1,
          .stages = {.narrow = Narrow::stages},
          .head_dim = HeadDim,
          .math = Mode,
          .starts_early = true,
          .medium_rows = has_medium ? medium_rows : 0,
          .narrow = narrow_cost<Narrow>(h100.wgmma_narrow),
          .wide = wide_cost<Wide>(wide_speed)};
}

template <DType Format, Math Mode, Scoring Kind>
Kernel kernel_for(int head_dim) {
  if (head_dim <= 64) return describe<Format, 64, Mode, Kind>();
  if (head_dim <= 128) return describe<Format, 128, Mode, Kind>();
  return describe<Format, 256, Mode, Kind>();
}

}  // namespace octavo::attention::cuda::sm90
