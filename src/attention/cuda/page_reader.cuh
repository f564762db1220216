#pragma once

#include "attention/cuda/layout.h"
#include "attention/cuda/task.cuh"

namespace octavo::attention::cuda {

/// One warp's walk through a piece's pages, `Keys` consecutive keys at a time.
///
/// Lane l looks up key l, a step ahead of its use; then all lanes copy each row together. Keys
/// past the piece's end and channels past the head's are never read: they arrive as zeros.
///
/// With `Scoring::general`, a piece may start behind its window, where pages may be gone. Those
/// keys arrive as copies of the first stored one, and are masked.
template <class Layout, int Keys, Reuse Expected, Scoring Kind = Scoring::plain>
class PageReader {
 public:
  /// A lane copies the same unit of this many rows of each step.
  static constexpr int passes = Keys * Layout::units / warp_size;
  static_assert(Layout::units <= warp_size && Keys * Layout::units % warp_size == 0);

  /// The warp takes the rows from `first_row` on of each step's `key_step`, and of each row the
  /// layout's width from `first_byte` on.
  __device__ __forceinline__ PageReader(const Task& task, int first_row, int key_step,
                                        int first_byte = 0)
      : task_(task),
        first_byte_(first_byte),
        key_step_(key_step),
        key_(task.piece.keys.begin + first_row + lane_ % Keys) {
    // The first steps are fetched back to back, too quickly to hide one lookup behind another.
    const int later = key_ + lane_ % 8 * key_step;
    if (later < task.piece.keys.end) prefetch_to_l1(page_id(later));
    fetch_page();
  }

  __device__ __forceinline__ static int row_of(unsigned lane, int pass) {
    return pass * (warp_size / Layout::units) + lane / Layout::units;
  }
  __device__ __forceinline__ static int unit_of(unsigned lane) { return lane % Layout::units; }
  __device__ __forceinline__ static int offset_of(unsigned lane, int pass) {
    return Layout::offset_below(row_of(0, pass), row_of(lane, 0), unit_of(lane));
  }

  /// Moves to the next step's keys; the first call, to the first step's.
  __device__ __forceinline__ void advance() {
    const Pages& cache = task_.params.cache;
    const std::uint32_t place = cache.place(page_, cache.page_size.remainder(stored(key_)));
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      places_[pass] = __shfl_sync(all_lanes, place, row_of(lane_, pass));
    }
    const bool in_head = own_byte() < cache.head_dim * cache.element_bytes;
    rows_left_ =
        in_head ? task_.piece.keys.end - key_ + static_cast<int>(lane_ % Keys) - row_of(lane_, 0)
                : 0;
    key_ += key_step_;
    fetch_page();
  }

  /// Starts to copy one pass of this step's rows of K or V into a tile, whose row `first_row` is
  /// the warp's first.
  __device__ __forceinline__ void copy_pass(int pass, Half half, SharedAddress tile,
                                            int first_row) const {
    const int offset = Keys % 8 == 0
                           ? first_row * Layout::pitch + offset_of(lane_, pass)
                           : Layout::offset(first_row + row_of(lane_, pass), unit_of(lane_));
    const std::byte* source = (half == Half::k ? keys_ : values_) +
                              std::uint64_t{places_[pass]} * task_.params.cache.grain;
    copy_async<Expected>(tile + offset, source, row_of(0, pass) < rows_left_);
  }

  __device__ __forceinline__ void copy(Half half, SharedAddress tile, int first_row = 0) const {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) copy_pass(pass, half, tile, first_row);
  }

 private:
  __device__ __forceinline__ int own_byte() const {
    return first_byte_ + unit_of(lane_) * unit_bytes;
  }

  /// This lane's unit of the task's head, in the first slot. Opaque, or it is added up every time.
  __device__ __forceinline__ const std::byte* own_unit(const std::byte* half) const {
    half += task_.kv_head * task_.params.cache.head_stride + own_byte();
    asm("" : "+l"(half));
    return half;
  }

  __device__ __forceinline__ int stored(int key) const {
    return Kind == Scoring::general ? max(key, first_stored_key_) : key;
  }

  __device__ __forceinline__ const std::int32_t* page_id(int key) const {
    return task_.piece.page_ids + task_.params.cache.page_size.quotient(stored(key));
  }

  __device__ __forceinline__ void fetch_page() {
    if (key_ < task_.piece.keys.end) page_ = __ldg(page_id(key_));
  }

  const Task& task_;
  const int first_byte_;
  const unsigned lane_ = held_lane_index();
  const std::byte* const keys_ = own_unit(task_.params.cache.k);
  const std::byte* const values_ = own_unit(task_.params.cache.v);
  const int first_stored_key_ = task_.first_stored_key();
  const int key_step_;
  int key_;  ///< that this lane looks up for the next step
  int page_ = 0;
  std::uint32_t places_[passes];  ///< of the rows that this lane copies in this step
  int rows_left_ = 0;             ///< that exist, from the first of those on
};

/// Has each thread of a warpgroup fetch one of a task's first keys, and its value, into L2.
template <int RowBytes, Scoring Kind>
__device__ __forceinline__ void prefetch_first_keys(const Task& task) {
  const Pages& cache = task.params.cache;
  const int first = Kind == Scoring::general ? task.first_stored_key() : task.piece.keys.begin;
  const int key = first + thread_index();
  if (key >= task.piece.keys.end) return;
  const int page = __ldg(task.piece.page_ids + cache.page_size.quotient(key));
  const std::uint64_t place = cache.place(page, cache.page_size.remainder(key));
  const std::int64_t row = place * cache.grain + task.kv_head * cache.head_stride;
#pragma unroll
  for (int byte = 0; byte < RowBytes; byte += 128) {
    if (byte >= cache.head_dim * cache.element_bytes) break;
    prefetch_to_l2(cache.k + row + byte);
    prefetch_to_l2(cache.v + row + byte);
  }
}

}  // namespace octavo::attention::cuda
