#pragma once

// Up to 128 rows against many keys, at the speed of `mma.sync`.
//
// The warps share a ring of K and V, and each owns a run of rows. FP8 stays FP8 in shared memory
// and is widened in registers, which halves the reads that the products compete with.
//
// Where shared memory is short, the ring has one stage, whose halves take turns: V arrives while K
// is scored, and the next K while V is summed. That costs a second barrier a step.
//
// The sums of a head of 512 do not fit a warp's registers, so a crew of two warps owns each run of
// rows. Both compute its scores, and each sums one slice of V's channels.

#include <algorithm>

#include "attention/cuda/fragments.cuh"
#include "attention/cuda/merge.cuh"
#include "attention/cuda/page_reader.cuh"
#include "attention/cuda/queries.cuh"
#include "attention/cuda/scores.cuh"
#include "attention/cuda/segments.cuh"
#include "attention/cuda/softmax.cuh"

namespace octavo::attention::cuda::sm80 {

/// A thread holds one row of each eight, and two keys and two channels of each eight in its slice.
template <DType Format, int HeadDim, Scoring Kind>
class WideTile {
 public:
  static constexpr DType format = Format;
  static constexpr DType math = math_type(format);
  static constexpr int head_dim = HeadDim;
  static constexpr int warps = group_warps;
  static constexpr int slices = ceil_div(head_dim, 256);
  static constexpr int crews = warps / slices;
  static constexpr int slice_dim = head_dim / slices;
  static constexpr int rows = crews * (slice_dim <= 128 ? 32 : 16);  // 128 sums a thread, at most
  static constexpr int row_bytes = head_dim * size_of(format);
  static constexpr int key_step = std::clamp(8192 / row_bytes, 16, 64);
  static constexpr int stages = 3;

  struct Stage {
    alignas(128) std::byte keys[key_step * row_bytes];
    alignas(128) std::byte values[key_step * row_bytes];
  };

  struct Shared {
    union {
      QueryTile<format, head_dim, rows> queries;
      unsigned merge_shares;
    };
    Stage ring[stages];  ///< a launch may leave off all but the first
  };

  __device__ __forceinline__ static void compute(const Task& task, const SegmentQueue<Kind>& queue,
                                                 Shared& shared) {
    WideTile(task, shared).attend(queue);
    wait_for_copies<0>();
    sync_group();  // no warp reads or fills the ring and the queries, so the next task may
  }

 private:
  static constexpr int warp_rows = rows / crews;
  static constexpr int warp_keys = key_step / crews;  ///< whose slice each warp copies
  static constexpr int thread_rows = warp_rows / 8;
  using Scores = float[thread_rows][key_step / 4];
  using Rows = Softmax<thread_rows, slice_dim / 4, 0b00011>;
  using Slice = TileReader<format, slice_dim, key_step>;

  __device__ __forceinline__ WideTile(const Task& task, Shared& shared)
      : task_(task),
        shared_(shared),
        pages_(task, place_.crew * warp_keys, key_step, place_.slice * (row_bytes / slices)) {}

  __device__ __forceinline__ void attend(const SegmentQueue<Kind>& queue) {
    const bool has_one_stage = task_.params.stages.wide == 1;
    has_one_stage ? start_ring<true>() : start_ring<false>();
    shared_.queries.fill(task_, QueryRows<head_dim, rows>(task_));
    sync_group();  // the queries are written
    Rows softmax([&](int r) { return shared_.queries.scales[row_of(r)]; });
    has_one_stage ? walk_keys<true>(softmax) : walk_keys<false>(softmax);
    deliver(queue.for_delivery(), softmax);
  }

  /// Each kind of ring has a loop of its own, since choosing at every step is slow.
  template <bool OneStage>
  __device__ __forceinline__ void walk_keys(Rows& softmax) {
    const KeyRange keys = task_.piece.keys;
    const KeyRange needed = task_.visible_to_any(first_row(), warp_rows);
    const KeyRange plain = task_.plain_keys<Kind>(first_row(), warp_rows);
    for (int key = keys.begin; key < keys.end; key += key_step) {
      const Stage& stage = await_keys<OneStage>();
      const bool is_needed = key < needed.end && key + key_step > needed.begin;
      Scores scores;
      if (is_needed) score(stage, scores);
      await_values<OneStage>();
      if (!is_needed) continue;
      if (key < plain.begin || key + key_step > plain.end) {
        shape_scores<Kind, 2>(
            scores, softmax.scales, task_, [&](int r) { return row_of(r); },
            key + accumulator_column(lane_index(), 0));
      }
      softmax.weigh(scores);
      accumulate(stage, scores, softmax);
    }
  }

  __device__ __forceinline__ int first_row() const { return place_.crew * warp_rows; }

  __device__ __forceinline__ int row_of(int r) const {
    return first_row() + 8 * r + lane_index() / 4;
  }

  __device__ __forceinline__ SharedAddress own_slice(const std::byte* tile) const {
    return shared_address(tile) + place_.slice * Slice::Layout::bytes;
  }

  __device__ __forceinline__ void fetch_keys(Stage& stage) {
    pages_.advance();
    pages_.copy(Half::k, own_slice(stage.keys), place_.crew * warp_keys);
  }

  __device__ __forceinline__ void fetch_values(Stage& stage) {
    pages_.copy(Half::v, own_slice(stage.values), place_.crew * warp_keys);
  }

  __device__ __forceinline__ void fetch(Stage& stage) {
    fetch_keys(stage);
    fetch_values(stage);
    commit_copies();
  }

  /// Fills all but the last stage, or the keys of the only one.
  template <bool OneStage>
  __device__ __forceinline__ void start_ring() {
    if constexpr (OneStage) {
      fetch_keys(shared_.ring[0]);
      commit_copies();
    } else {
      for (int stage = 0; stage < stages - 1; ++stage) fetch(shared_.ring[stage]);
    }
  }

  /// Returns the next step's stage, and starts to refill what the last step read.
  template <bool OneStage>
  __device__ __forceinline__ const Stage& await_keys() {
    if constexpr (OneStage) {
      wait_for_copies<0>();
      sync_group();  // this step's keys have landed, and every warp has summed the last values
      fetch_values(shared_.ring[0]);
      commit_copies();
    } else {
      wait_for_copies<stages - 2>();
      sync_group();  // this step's stage has landed, and every warp has left the last one
      fetch(shared_.ring[stage_]);
      stage_ = stage_ + 1 == stages ? 0 : stage_ + 1;
    }
    return shared_.ring[OneStage ? 0 : stage_];
  }

  /// In a ring of several stages, the values came with their keys.
  template <bool OneStage>
  __device__ __forceinline__ void await_values() {
    if (!OneStage) return;
    wait_for_copies<0>();
    sync_group();  // this step's values have landed, and every warp has scored its keys
    fetch_keys(shared_.ring[0]);
    commit_copies();
  }

  /// Adds a × b, 16 × 16, to the thread's rows from `r` on and its columns from `c` on.
  template <int Columns>
  __device__ __forceinline__ static void add_product(const Fragment& a, const Fragment& b,
                                                     float (&sums)[thread_rows][Columns], int r,
                                                     int c) {
    multiply_add<math>(a, b[0], b[1], sums[r][c], sums[r][c + 1], sums[r + 1][c],
                       sums[r + 1][c + 1]);
    multiply_add<math>(a, b[2], b[3], sums[r][c + 2], sums[r][c + 3], sums[r + 1][c + 2],
                       sums[r + 1][c + 3]);
  }

  __device__ __forceinline__ void score(const Stage& stage, Scores& scores) const {
    const TileReader<math, head_dim, rows> query_tile{shared_address(shared_.queries.rows)};
    const TileReader<format, head_dim, key_step> key_tile{shared_address(stage.keys)};
#pragma unroll
    for (auto& row : scores) {
#pragma unroll
      for (float& product : row) product = 0;
    }
#pragma unroll
    for (int channel = 0; channel < head_dim; channel += 16) {
      Fragment queries[thread_rows / 2];
#pragma unroll
      for (int r = 0; r < thread_rows; r += 2) {
        queries[r / 2] = query_tile.template by_channels<Side::a>(first_row() + 8 * r, channel);
      }
#pragma unroll
      for (int key = 0; key < key_step; key += 16) {
        const Fragment keys = key_tile.template by_channels<Side::b>(key, channel);
#pragma unroll
        for (int r = 0; r < thread_rows; r += 2)
          add_product(queries[r / 2], keys, scores, r, key / 4);
      }
    }
  }

  __device__ __forceinline__ void accumulate(const Stage& stage, const Scores& weights,
                                             Rows& softmax) const {
    const Slice value_tile{own_slice(stage.values)};
#pragma unroll
    for (int key = 0; key < key_step; key += 16) {
      Fragment packed[thread_rows / 2];
#pragma unroll
      for (int r = 0; r < thread_rows; r += 2) packed[r / 2] = pack_weights<math>(weights, r, key);
#pragma unroll
      for (int channel = 0; channel < slice_dim; channel += 16) {
        const Fragment values = value_tile.template by_rows<Side::b>(key, channel);
#pragma unroll
        for (int r = 0; r < thread_rows; r += 2) {
          add_product(packed[r / 2], values, softmax.sums, r, channel / 4);
        }
      }
    }
  }

  __device__ __forceinline__ void deliver(const Task& task, Rows& softmax) const {
    constexpr bool fp8 = size_of(format) == 1;
    const Delivery<head_dim, rows, Kind> delivery(task, wide_partials<Kind>(task));
    const float scale = task_.params.cache.v_scale.at(task_.kv_head) * widening_scale(format);
    const int channel = place_.slice * slice_dim + first_delivered_channel(fp8, lane_index());
#pragma unroll
    for (int r = 0; r < thread_rows; ++r) {
      State<slice_dim / 16> state;
      state.log_sum = softmax.finish(r, scale);
#pragma unroll
      for (int i = 0; i < slice_dim / 16; ++i) {
        state.means[i] = delivered_channels<fp8>(&softmax.sums[r][4 * i]);
      }
      delivery.template put<slice_dim>(row_of(r), channel, state);
    }
    if (delivery.template finish_wide<slice_dim / 16, 256 / head_dim + 1>(shared_.merge_shares))
      delivery.join();
  }

  const Task& task_;
  Shared& shared_;
  const WarpPlace<slices> place_{warp_index()};
  int stage_ = stages - 1;  ///< of the latest step
  PageReader<typename Slice::Layout, warp_keys, Reuse::likely, Kind> pages_;
};

}  // namespace octavo::attention::cuda::sm80
