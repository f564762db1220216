#pragma once

// The GEMM's stages in shared memory, and the producer warps that fill them.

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

  /// `copy(stage)` starts this thread's copies.
  template <class Copy>
  __device__ __forceinline__ void produce(Copy copy) {
    S& stage = current();
    stage.free.wait(lap_ ^ 1);
    copy(stage);
    stage.full.arrive_after_copies();
    advance();
  }

  /// It asks after the next stage before it reads this one, so that the answer costs no time.
  template <class Read>
  __device__ __forceinline__ void consume(Read read) {
    S& stage = current();
    if (!is_full_) stage.full.wait(lap_);
    advance();
    is_full_ = current().full.has_ended(lap_);
    read(stage);
    stage.free.arrive();
  }

 private:
  __device__ __forceinline__ S& current() const {
    return *static_cast<S*>(__cvta_shared_to_generic(at_));
  }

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

/// Copies a task's weights. Columns past the matrix become zeros, and strips past it repeat its
/// last.
template <class S>
class WeightFeed {
 public:
  __device__ __forceinline__ WeightFeed(const Stack& stack, const Task& task, int thread)
      : layout_(stack.layout),
        thread_(thread),
        last_(stack.layout.strips() - 1 - task.first_strip()) {
    const std::int64_t first = stack.stacked_strip(task.expert, task.first_strip());
    codes_ = stack.codes + first * layout_.strip_code_bytes + thread % warp_size * unit_bytes;
    records_ =
        stack.records + (first + min(thread / strip_threads, last_)) * layout_.strip_record_bytes;
  }

  __device__ __forceinline__ void copy(int step, S& stage) const {
    copy_codes(step, stage);
    if constexpr (S::record_bytes > 0) copy_records(step, stage);
  }

 private:
  static constexpr int warp_bytes = warp_size * unit_bytes;
  static constexpr int warp_strips = S::strips * warp_size / feed_threads;
  static constexpr int strip_threads = feed_threads / S::strips;
  /// Where a block has many tokens, other blocks want the same weights.
  static constexpr Reuse reuse = S::warp_strips > 1 ? Reuse::likely : Reuse::unlikely;

  __device__ __forceinline__ void copy_codes(int step, S& stage) const {
    const int first = thread_ / warp_size * warp_strips;
    const SharedAddress target =
        shared_address(stage.codes[first]) + thread_ % warp_size * unit_bytes;
    const int start = step * S::code_bytes;
#pragma unroll
    for (int strip = 0; strip < warp_strips; ++strip) {
      const std::byte* source =
          codes_ +
          static_cast<unsigned>(min(first + strip, last_) * layout_.strip_code_bytes + start);
#pragma unroll
      for (int at = 0; at < S::code_bytes; at += warp_bytes) {
        copy_async<reuse>(target + strip * S::code_bytes + at, source + at,
                          at < tile_bytes(S::C::kind) || start + at < layout_.strip_code_bytes);
      }
    }
  }

  __device__ __forceinline__ void copy_records(int step, S& stage) const {
    const int start = (step * S::depth >> layout_.span_shift) * layout_.record_bytes;
    const int bytes = max(S::depth >> layout_.span_shift, 1) * layout_.record_bytes;
    const SharedAddress target = shared_address(stage.records[thread_ / strip_threads]);
#pragma unroll
    for (int done = 0; done < S::record_bytes; done += strip_threads * unit_bytes) {
      const int at = done + thread_ % strip_threads * unit_bytes;
      if (at >= bytes) break;
      copy_async<Reuse::likely>(target + at, records_ + start + at,
                                start + at < layout_.strip_record_bytes);
    }
  }

  const Layout& layout_;
  const int thread_;
  const int last_;  ///< the matrix's last strip, counted from the task's first
  const std::byte* codes_;
  const std::byte* records_;
};

/// Copies a task's tokens. Columns past x become zeros.
template <class S>
class InputFeed {
 public:
  __device__ __forceinline__ InputFeed(const Operand& x, const Task& task, int thread)
      : row_units_(static_cast<int>(x.width()) / Octet::size),
        unit_(thread % tile_units),
        passes_(ceil_div(task.tokens - thread / tile_units, pass_rows)),
        offset_(S::X::offset(thread / tile_units, unit_)),
        source_(static_cast<const uint4*>(x.elements.data) +
                std::int64_t{task.token + thread / tile_units} * row_units_ + unit_) {}

  __device__ __forceinline__ void copy(int step, S& stage) const {
    const int first = step * S::X::units;
    const uint4* source = source_ + first;
    SharedAddress target = shared_address(stage.x) + offset_;
#pragma unroll(S::tokens > 16 ? 4 : 1)
    for (int pass = 0; pass < passes_; ++pass) {
#pragma unroll
      for (int tile = 0; tile < S::tiles; ++tile) {
        copy_async<Reuse::likely>(target + tile * S::X::panel_bytes, source + tile * tile_units,
                                  first + tile * tile_units + unit_ < row_units_);
      }
      source += pass_rows * row_units_;
      target += pass_rows * S::X::pitch;
    }
  }

 private:
  static constexpr int tile_units = tile_columns / Octet::size;
  static constexpr int pass_rows = feed_threads / tile_units;
  static_assert(pass_rows % 8 == 0, "a thread's rows must all be swizzled alike");

  const int row_units_;
  const int unit_;
  const int passes_;
  const int offset_;
  const uint4* source_;
};

/// Weights do not wait for the previous kernel, so memory stays busy while that one runs.
template <class S>
__device__ __forceinline__ void feed_weights(const Job& job, Ring<S> ring, int thread) {
  for_each_task<S>(job, [&](const Task& task) {
    const WeightFeed<S> feed(job.gemm.weights.packed, task, thread);
    for (int step = task.begin; step < task.end; ++step)
      ring.produce([&](S& stage) { feed.copy(step, stage); });
  });
}

template <class S>
__device__ __forceinline__ void feed_input(const Job& job, Ring<S> ring, int thread) {
  for_each_task<S>(job, [&](const Task& task) {
    const InputFeed<S> feed(job.gemm.x, task, thread);
    await_previous_kernel();
    for (int step = task.begin; step < task.end; ++step)
      ring.produce([&](S& stage) { feed.copy(step, stage); });
  });
}

}  // namespace octavo::ops::cuda::packed
