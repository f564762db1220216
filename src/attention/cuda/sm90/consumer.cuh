#pragma once

#include "attention/cuda/merge.cuh"
#include "attention/cuda/sm90/pipeline.cuh"
#include "attention/cuda/sm90/wgmma.cuh"
#include "attention/cuda/softmax.cuh"

namespace octavo::attention::cuda::sm90 {

/// A warpgroup that computes 64 rows of each wide tile.
///
/// The two consumers take turns: while one has the tensor cores, for a step's sums and the next
/// step's scores, the other makes its weights.
template <class Tile>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(typename Tile::Shared& shared, int index)
      : shared_(shared), index_(index) {
    if (index == 1) pass_turn(index);
  }

  __device__ __forceinline__ void compute(const Task& tile) {
    const Task task = tile.part(index_ * consumer_rows, consumer_rows);
    load_queries(task);
    Rows softmax([&](int r) { return shared_.queries[index_].scales[row_of(r)]; });
    if (task.piece.keys.size() > 0) attend(task, softmax);
    deliver(task, softmax);
  }

 private:
  static constexpr int head_dim = Tile::head_dim;
  static constexpr int key_step = Tile::key_step;
  static constexpr DType math = Tile::Values::used;
  using Scores = float[2][key_step / 4];
  using Weights = Fragment[key_step / 16];
  using Rows = Softmax<2, head_dim / 4, 0b00011>;

  __device__ __forceinline__ void attend(const Task& task, Rows& softmax) {
    const KeyRange keys = task.piece.keys;
    const KeyRange unmasked = task.visible_to_all(0, consumer_rows);
    Scores scores;
    Weights weights;

    await(shared_.key_barriers, keys_);
    await_turn(index_);
    start_scores(scores);
    pass_turn(index_);
    for (int key = keys.begin;;) {
      await_products<0>(scores);
      release(shared_.key_barriers, keys_);
      if (key < unmasked.begin || key + key_step > unmasked.end) {
        mask_scores<2>(scores, task, row_of, key + accumulator_column(lane_index(), 0));
      }
      softmax.weigh_hopefully(scores, key == keys.begin,
                              [&](const Scores& made) { pack(made, weights); });
      await(shared_.value_barriers, values_);
      key += key_step;
      if (key >= keys.end) break;

      await(shared_.key_barriers, keys_);
      await_turn(index_);
      start_sums(weights, softmax);
      start_scores(scores);
      pass_turn(index_);
      await_products<1>(softmax.sums);
      release(shared_.value_barriers, values_);
    }
    start_sums(weights, softmax);
    await_products<0>(softmax.sums);
    release(shared_.value_barriers, values_);
  }

  __device__ __forceinline__ static int row_of(int r) {
    return thread_index() / warp_size * 16 + 8 * r + lane_index() / 4;
  }

  template <int Stages>
  __device__ __forceinline__ static void await(RingBarriers<Stages>& ring, Cursor<Stages> cursor) {
    ring.full[cursor.stage].wait(cursor.lap);
  }

  template <int Stages>
  __device__ __forceinline__ static void release(RingBarriers<Stages>& ring,
                                                 Cursor<Stages>& cursor) {
    ring.free[cursor.stage].arrive();
    cursor = cursor.next();
  }

  __device__ __forceinline__ void load_queries(const Task& task) {
    const QueryRows<head_dim, consumer_rows> queries(task);
    sync_group();  // every warp is done with the previous task's
    shared_.queries[index_].fill(task, queries);
    publish_to_tensor_cores();
    sync_group();  // they are written
  }

  __device__ __forceinline__ void start_scores(Scores& scores) const {
    using Keys = typename Tile::Keys;
    const Operand<typename Tile::Queries::Layout> queries(shared_.queries[index_].rows);
    const Operand<typename Keys::Layout> keys(shared_.keys.stage(keys_.stage));
    begin_products();
    multiply_shared<Keys::used, false>(queries.columns_from(0), keys.columns_from(0), scores);
#pragma unroll
    for (int byte = 32; byte < head_dim * size_of(Keys::used); byte += 32) {
      multiply_shared<Keys::used, true>(queries.columns_from(byte), keys.columns_from(byte),
                                        scores);
    }
    commit_products();
  }

  __device__ __forceinline__ static void pack(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int key = 0; key < key_step; key += 16) {
      weights[key / 16] = pack_weights<math>(scores, 0, key);
#pragma unroll
      for (std::uint32_t& word : weights[key / 16].words) asm volatile("" : "+r"(word));
    }
  }

  __device__ __forceinline__ void start_sums(const Weights& weights, Rows& softmax) const {
    using Layout = typename Tile::Values::Layout;
    const std::byte* tile = shared_.values.stage(values_.stage);
    pin(softmax.sums);
    begin_products();
#pragma unroll
    for (int key = 0; key < key_step; key += 16) {
      multiply_registers<math, 0>(weights[key / 16], Operand<Layout>(tile).rows_from(key),
                                  softmax.sums);
      if constexpr (head_dim > 128) {
        const Operand<Layout> upper(tile + 2 * Layout::panel_bytes);
        multiply_registers<math, 32>(weights[key / 16], upper.rows_from(key), softmax.sums);
      }
    }
    commit_products();
  }

  __device__ __forceinline__ void deliver(const Task& task, Rows& softmax) const {
    const Delivery<head_dim, consumer_rows, consumers> delivery(task, task.params.wide, index_);
    const float scale = task.params.cache.v_scale.at(task.kv_head);
    const int lane = lane_index() % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      State<head_dim / 16> state;
      state.log_sum = softmax.finish(r, scale);
#pragma unroll
      for (int i = 0; i < head_dim / 16; ++i) state.means[i] = four_channels(softmax.sums[r], i);
      delivery.put(row_of(r), Tile::Values::widens ? 4 * lane : lane % 2 * 8 + lane / 2 * 4, state);
    }
    delivery.template finish<head_dim / 16, 256 / head_dim + 1>();
  }

  /// Four consecutive channels of a row's i-th 16. The producer has arranged that for FP8; else
  /// neighbouring lanes trade a pair.
  __device__ __forceinline__ static float4 four_channels(const float (&sums)[head_dim / 4], int i) {
    if constexpr (Tile::Values::widens) {
      const float* low = &sums[2 * i];
      const float* high = &sums[2 * i + head_dim / 8];
      return {low[0], low[1], high[0], high[1]};
    } else {
      const float* own = &sums[4 * i];
      const bool odd = lane_index() % 2 == 1;
      const float first = __shfl_xor_sync(all_lanes, odd ? own[0] : own[2], 1);
      const float second = __shfl_xor_sync(all_lanes, odd ? own[1] : own[3], 1);
      return odd ? float4{first, second, own[2], own[3]} : float4{own[0], own[1], first, second};
    }
  }

  typename Tile::Shared& shared_;
  const int index_;
  Cursor<Tile::Keys::stages> keys_;
  Cursor<Tile::Values::stages> values_;
};

}  // namespace octavo::attention::cuda::sm90
