#pragma once

#include "attention/cuda/merge.cuh"
#include "attention/cuda/segments.cuh"
#include "attention/cuda/sm90/walks.cuh"
#include "device/cuda/early_start.cuh"

namespace octavo::attention::cuda::sm90 {

/// A warpgroup that computes 64 rows of each wide tile.
template <class Tile>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(typename Tile::Shared& shared, int index)
      : shared_(shared), index_(index), intake_(shared, index) {}

  /// Walks a queue. A task's queries are loaded while the previous task's rows are delivered.
  __device__ __forceinline__ void compute(const Params& params, PendingPiece first) {
    SegmentQueue<Tile::scoring> queue(params, first);
    await_previous_kernel();
    Queries queries(own_part(params, queue.segment()));
    while (queue.segment().rows > 0) {
      const Task task = own_part(params, queue.segment());
      queue.look_ahead();
      share(task, queries);
      Rows softmax([&](int r) { return shared_.queries[index_].scales[row_of(r)]; });
      if (!Tile::fp8_sums && task.piece.rows <= 0) {
        if constexpr (!Tile::fp8_sums) skip(task);
      } else if (task.piece.keys.size() > 0) {
        Walk(intake_, softmax).attend(task);
      }
      const Task done = queue.for_delivery().part(index_ * consumer_rows, consumer_rows);
      queue.advance();
      if constexpr (has_room) queries = Queries(own_part(params, queue.segment()));
      deliver(done, softmax);
      if constexpr (!has_room) queries = Queries(own_part(params, queue.segment()));
    }
  }

 private:
  static constexpr int head_dim = Tile::head_dim;
  static constexpr bool has_room = head_dim <= 128;  ///< in registers, for queries beside sums
  using Queries = QueryRows<head_dim, consumer_rows>;
  using Rows = ConsumerRows<Tile>;
  using Walk = std::conditional_t<Tile::fp8_sums, Fp8Walk<Tile>, DirectWalk<Tile>>;

  __device__ __forceinline__ Task own_part(const Params& params, const Piece& piece) const {
    return Task::of(params, piece).part(index_ * consumer_rows, consumer_rows);
  }

  __device__ __forceinline__ void share(const Task& task, const Queries& queries) {
    sync_group();  // every warp is done with the previous task's
    // By way of a shuffle, or the assembler keeps each store's address from task to task, and
    // spills.
    shared_.queries[__shfl_sync(all_lanes, index_, 0)].fill(task, queries);
    publish_to_tensor_cores();
    sync_group();  // they are written
  }

  /// A tile of few rows leaves this consumer none, and so the tensor cores to the other. FP8
  /// sums are quick enough without this, and have no register for it.
  __device__ __forceinline__ void skip(const Task& task) {
    const KeyRange keys = task.piece.keys;
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += Tile::key_step) intake_.skip_step();
  }

  __device__ __forceinline__ void deliver(const Task& task, Rows& softmax) const {
    const Delivery<head_dim, consumer_rows, Tile::scoring, consumers> delivery(
        task, wide_partials<Tile::scoring>(task), index_);
    const float scale = task.params.cache.v_scale.at(task.kv_head);
    const auto lane = static_cast<int>(held_lane_index());
    constexpr bool arranged = Tile::Values::change != Change::none;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      State<head_dim / 16> state;
      state.log_sum = softmax.finish(r, scale);
#pragma unroll
      for (int i = 0; i < head_dim / 16; ++i) state.means[i] = four_channels(softmax.sums[r], i);
      delivery.put(row_of(r), first_delivered_channel(arranged, lane), state);
    }
    // Most tiles end here, and a short one would feel the jumps past the code for the others.
    if (task.piece.splits == 1 && !task.piece.level.is_cascaded()) [[likely]]
      return;
    unsigned& message = shared_.merge_shares[index_];
    if (delivery.template finish_wide<head_dim / 16, 256 / head_dim + 1>(message)) delivery.join();
  }

  /// Four consecutive channels of a row's i-th 16. The producer has arranged that for FP8; else
  /// neighbouring lanes trade a pair.
  __device__ __forceinline__ static float4 four_channels(const float (&sums)[head_dim / 4], int i) {
    if constexpr (Tile::Values::change == Change::widen) {
      const float* low = &sums[2 * i];
      const float* high = &sums[2 * i + head_dim / 8];
      return {low[0], low[1], high[0], high[1]};
    } else {
      return delivered_channels<Tile::Values::change == Change::transpose>(&sums[4 * i]);
    }
  }

  typename Tile::Shared& shared_;
  const int index_;
  Intake<Tile> intake_;
};

}  // namespace octavo::attention::cuda::sm90
