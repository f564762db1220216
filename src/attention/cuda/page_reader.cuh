#pragma once

#include "attention/cuda/layout.h"
#include "attention/cuda/task.cuh"

namespace octavo::attention::cuda {

/// One warp's walk through a piece's pages, `Keys` consecutive keys at a time.
///
/// Lane l looks up key l, a step ahead of its use; then all lanes copy each row together. Keys
/// past the piece's end and channels past the head's are never read: they arrive as zeros.
template <class Layout, int Keys, Reuse Expected>
class PageReader {
 public:
  /// Starts at the piece's key `first`, and moves on by `stride` keys a step.
  __device__ __forceinline__ PageReader(const Task& task, int first, int stride)
      : task_(task), stride_(stride), key_(task.piece.keys.begin + first + lane_index() % Keys) {
    // The first steps are fetched back to back, too quickly to hide one lookup behind another.
    const int later = key_ + lane_index() % 8 * stride;
    if (later < task.piece.keys.end) prefetch_to_l1(page_id(later));
    fetch_page();
  }

  /// Moves to the next step's keys; the first call, to the first step's.
  __device__ __forceinline__ void advance() {
    const Pages& cache = task_.params.cache;
    const std::int64_t offset =
        cache.offset(page_, cache.page_size.remainder(key_)) + task_.kv_head * cache.head_stride;
    offset_ = key_ < task_.piece.keys.end ? offset : absent;
    key_ += stride_;
    fetch_page();
  }

  /// Calls `visit(row, unit)` for each unit of a step's rows that this lane copies.
  template <class Visit>
  __device__ __forceinline__ static void for_each_unit(Visit visit) {
    static_assert(Layout::units <= warp_size && Keys * Layout::units % warp_size == 0);
#pragma unroll
    for (int pass = 0; pass < Keys; pass += warp_size / Layout::units) {
      visit(pass + lane_index() / Layout::units, lane_index() % Layout::units);
    }
  }

  /// Starts to copy this step's rows of K or V into a tile, from its row `first_row` on.
  __device__ __forceinline__ void copy(const std::byte* source, SharedAddress tile,
                                       int first_row = 0) const {
    const Pages& cache = task_.params.cache;
    for_each_unit([&](int row, int unit) {
      const std::int64_t offset = __shfl_sync(all_lanes, offset_, row);
      const int place = Keys % 8 == 0 ? first_row * Layout::pitch + Layout::offset(row, unit)
                                      : Layout::offset(first_row + row, unit);
      copy_async<Expected>(tile + place, source + unit * unit_bytes + offset,
                           offset >= 0 && unit * unit_bytes < cache.head_dim * cache.element_bytes);
    });
  }

 private:
  static constexpr std::int64_t absent = -unit_bytes;

  __device__ __forceinline__ const std::int32_t* page_id(int key) const {
    return task_.page_ids() + task_.params.cache.page_size.quotient(key);
  }

  __device__ __forceinline__ void fetch_page() {
    if (key_ < task_.piece.keys.end) page_ = __ldg(page_id(key_));
  }

  const Task& task_;
  int stride_;
  int key_;
  int page_ = 0;
  std::int64_t offset_ = absent;
};

}  // namespace octavo::attention::cuda
