#pragma once

// The producer warps that stream packed weights into the ring.

#include "ops/cuda/packed/ring.cuh"
#if __CUDA_ARCH__ >= 900
#include "ops/cuda/sm90/read_ahead.cuh"
#endif

namespace octavo::ops::cuda::packed {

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

/// Weights do not wait for the previous kernel, so memory stays busy while that one runs. Two steps
/// are in flight then, or its few reads would queue behind them, and four afterwards. Once all are
/// asked for, the next GEMM's come into L2 until the consumers have caught up.
template <class S>
__device__ __forceinline__ void feed_weights(const Job& job, Ring<S> ring, int thread) {
  for_each_task<S>(job, [&](const Task& task) {
    const WeightFeed<S> feed(job.gemm.weights.packed, task, thread);
    for (int step = task.begin; step < task.end; ++step) {
      const bool holds_back = !job.gemm.groups.are_new && ring.awaits_first();
      holds_back ? wait_for_copies<1>() : wait_for_copies<3>();
      S& stage = ring.next_free();
      feed.copy(step, stage);
      stage.full.arrive_after_copies();
      commit_copies();
    }
  });
#if __CUDA_ARCH__ >= 900
  if (thread == 0 && job.gemm.next_weights.data != nullptr)
    sm90::read_next_weights(job.gemm.next_weights, [&] { return ring.is_drained(); });
#endif
}

}  // namespace octavo::ops::cuda::packed
