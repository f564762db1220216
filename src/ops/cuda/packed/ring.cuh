#pragma once

// The GEMM's stages in shared memory, and the tasks that pass through them.

#include "device/cuda/phase_barrier.cuh"
#include "device/cuda/tile_layout.h"
#include "ops/cuda/packed/codecs.cuh"
#include "ops/cuda/packed/kernels.h"
#include "ops/cuda/shares.cuh"

namespace octavo::ops::cuda::packed {

/// As many threads copy weights, and as many others x.
constexpr int feed_threads = 2 * warp_size;

/// What one step multiplies.
template <class Decoder, int WarpStrips, int Tokens, int StepBytes>
struct Stage {
  using C = Decoder;
  static constexpr int warp_strips = WarpStrips;
  static constexpr int tokens = Tokens;
  static constexpr int strips = Tiling{WarpStrips, Tokens, StepBytes}.strips();
  static constexpr int depth = Tiling{WarpStrips, Tokens, StepBytes}.depth(C::kind);
  static constexpr int tiles = depth / tile_columns;
  static constexpr int code_bytes = tiles * tile_bytes(C::kind);
  static constexpr int record_bytes =
      depth / C::scale_columns * record_bytes_of(C::kind, scale_bytes(C::kind) == 2);
  using X = TileLayout<Tokens, 2 * depth>;

  __device__ __forceinline__ TileReader<C> reader(const Layout& layout, int strip, int tile,
                                                  int lane) const {
    return {layout, codes[strip] + tile * tile_bytes(C::kind), records[strip], tile * tile_columns,
            lane};
  }

  alignas(1024) std::byte x[X::bytes];  ///< the rows past a task's tokens are left as they were
  alignas(16) std::byte codes[strips][code_bytes];
  alignas(16) std::byte records[strips][record_bytes > 0 ? record_bytes : unit_bytes];
  PhaseBarrier full;  ///< every producer thread's copies have landed
  PhaseBarrier free;  ///< every consumer warp has read the stage
};

/// One thread's walk around the ring, which has as many stages as the GPU has room for.
template <class S>
class Ring {
 public:
  /// For the whole warp. The shuffle keeps the address in a register: the assembler would rather
  /// work it out anew at each step, which is slow.
  __device__ __forceinline__ Ring(S* stages, int size)
      : begin_(__shfl_sync(all_lanes, shared_address(stages), 0)),
        end_(begin_ + size * sizeof(S)) {}

  /// For a producer, which must then arrive at the stage's `full`.
  __device__ __forceinline__ S& next_free() {
    S& stage = current();
    stage.free.wait(lap_ ^ 1);
    advance();
    return stage;
  }

  /// For a consumer, which must then arrive at the stage's `free`. It also asks after the stage
  /// that follows, so that the answer costs no time.
  __device__ __forceinline__ S& next_full() {
    S& stage = current();
    if (!is_full_) stage.full.wait(lap_);
    advance();
    is_full_ = current().full.has_ended(lap_);
    return stage;
  }

  /// For a producer: whether the ring's very first stage is still to be filled.
  __device__ __forceinline__ bool awaits_first() {
    has_begun_ = has_begun_ || stage_at(begin_).full.has_ended(0);
    return !has_begun_;
  }

  /// For a producer that has filled some: whether they have all been read.
  __device__ __forceinline__ bool is_drained() const {
    const bool has_wrapped = at_ == begin_;
    return stage_at((has_wrapped ? end_ : at_) - sizeof(S))
        .free.has_ended(has_wrapped ? lap_ ^ 1 : lap_);
  }

 private:
  __device__ __forceinline__ static S& stage_at(SharedAddress address) {
    return *static_cast<S*>(__cvta_shared_to_generic(address));
  }

  __device__ __forceinline__ S& current() const { return stage_at(at_); }

  __device__ __forceinline__ void advance() {
    at_ += sizeof(S);
    if (at_ != end_) return;
    at_ = begin_;
    lap_ ^= 1;
  }

  const SharedAddress begin_;
  const SharedAddress end_;
  SharedAddress at_ = begin_;
  int lap_ = 0;
  bool has_begun_ = false;
  bool is_full_ = false;  ///< the current stage is known to be
};

/// A share, for as many of its group's tokens as a block holds.
struct Task : Shares::Share {
  int expert;
  int token;
  int tokens;

  __device__ __forceinline__ int first_strip() const { return row / strip_rows; }
};

template <class S, class Visit>
__device__ __forceinline__ void for_each_task(const Job& job, Visit visit) {
  for_each_share(job.gemm, job.shares, [&](const Shares::Share& share, const RowGroup& group) {
#pragma unroll 1
    for (int done = 0; done < group.rows; done += S::tokens)
      visit(Task{share, group.expert, group.first_row + done, min(S::tokens, group.rows - done)});
  });
}

}  // namespace octavo::ops::cuda::packed
