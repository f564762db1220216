#pragma once

#include "attention/cuda/merge.cuh"
#include "attention/cuda/sm90/pipeline.cuh"
#include "attention/cuda/sm90/wgmma.cuh"
#include "attention/cuda/softmax.cuh"

namespace octavo::attention::cuda::sm90 {

/// A warpgroup that computes 64 rows of each wide tile.
///
/// Softmax is hidden twice over. A step's weights are made while the tensor cores add up the
/// previous step's values, and the two consumers take turns at starting their products.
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
  static constexpr int key_step = Tile::key_step;
  static constexpr DType math = math_type(Tile::format);
  using Scores = float[2][key_step / 4];
  using Weights = Fragment[key_step / 16];
  using Rows = Softmax<2, Tile::head_dim / 4, 0b00011>;

  __device__ __forceinline__ void attend(const Task& task, Rows& softmax) {
    const KeyRange keys = task.piece.keys;
    const KeyRange unmasked = task.visible_to_all(0, consumer_rows);
    Scores scores;
    Weights weights;
    const auto weigh = [&](int key) {
      release(shared_.key_ring, keys_);
      if (key < unmasked.begin || key + key_step > unmasked.end) {
        mask_scores(scores, task, row_of,
                    [&](int k) { return key + accumulator_column(lane_index(), k); });
      }
      softmax.weigh(scores);
    };

    await(shared_.key_ring, keys_);
    await_turn(index_);
    start_scores(scores);
    pass_turn(index_);
    await_products<0>(scores);
    weigh(keys.begin);
    pack(scores, weights);

    for (int key = keys.begin + key_step; key < keys.end; key += key_step) {
      await(shared_.key_ring, keys_);
      await(shared_.value_ring, values_);
      await_turn(index_);
      start_scores(scores);
      start_sums(weights, softmax);
      pass_turn(index_);
      await_products<1>(scores);
      weigh(key);
      pin(scores);
      await_products<0>(softmax.sums);
      release(shared_.value_ring, values_);
      softmax.rescale();
      pack(scores, weights);
    }

    await(shared_.value_ring, values_);
    start_sums(weights, softmax);
    await_products<0>(softmax.sums);
    release(shared_.value_ring, values_);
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
    cursor.advance();
  }

  __device__ __forceinline__ void load_queries(const Task& task) {
    sync_group();  // every warp is done with the previous task's
    shared_.queries[index_].load(task);
    publish_to_tensor_cores();
    sync_group();  // they are written
  }

  __device__ __forceinline__ void start_scores(Scores& scores) const {
    const auto& queries = shared_.queries[index_];
    begin_products();
    if constexpr (!Tile::fp8) {
      add_scores<false>(queries.rows, scores);
    } else if constexpr (Tile::query_terms == 1) {
      add_scores<false>(queries.terms[0], scores);
    } else {
      // FP8 products are summed in fewer bits than FP32, so the small term goes first.
      add_scores<false>(queries.terms[1], scores);
      add_scores<true>(queries.terms[0], scores);
    }
    commit_products();
  }

  template <bool Add>
  __device__ __forceinline__ void add_scores(const std::byte* query_tile, Scores& scores) const {
    const Operand<typename Tile::Queries::Layout> queries(query_tile);
    const Operand<typename Tile::StoredLayout> keys(shared_.keys[keys_.stage]);
    multiply_shared<Tile::format, Add>(queries.columns_from(0), keys.columns_from(0), scores);
#pragma unroll
    for (int byte = 32; byte < Tile::head_dim * size_of(Tile::format); byte += 32) {
      multiply_shared<Tile::format, true>(queries.columns_from(byte), keys.columns_from(byte),
                                          scores);
    }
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
    using Layout = typename Tile::ValueLayout;
    const std::byte* tile = shared_.values[values_.stage];
    pin(softmax.sums);
    begin_products();
#pragma unroll
    for (int key = 0; key < key_step; key += 16) {
      multiply_registers<math, 0>(weights[key / 16], Operand<Layout>(tile).rows_from(key),
                                  softmax.sums);
      if constexpr (Tile::head_dim > 128) {
        const Operand<Layout> upper(tile + 2 * Layout::panel_bytes);
        multiply_registers<math, 32>(weights[key / 16], upper.rows_from(key), softmax.sums);
      }
    }
    commit_products();
  }

  /// Neighbouring lanes trade pairs of channels, so that each can store four in a row.
  __device__ __forceinline__ void deliver(const Task& task, Rows& softmax) const {
    const Delivery<Tile::head_dim, consumer_rows, consumers> delivery(task, task.params.wide,
                                                                      index_);
    const float scale = task.params.cache.v_scale.at(task.kv_head);
    const bool odd = lane_index() % 2 == 1;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float log_sum = softmax.finish(r, scale);
#pragma unroll
      for (int channel = 0; channel < Tile::head_dim; channel += 16) {
        const float* low = &softmax.sums[r][2 * Tile::eight_of(channel)];
        const float* high = &softmax.sums[r][2 * Tile::eight_of(channel + 8)];
        const float first = __shfl_xor_sync(all_lanes, odd ? low[0] : high[0], 1);
        const float second = __shfl_xor_sync(all_lanes, odd ? low[1] : high[1], 1);
        const float4 mean =
            odd ? float4{first, second, high[0], high[1]} : float4{low[0], low[1], first, second};
        delivery.put(row_of(r), channel + (odd ? 8 : 0) + lane_index() % 4 / 2 * 4,
                     {mean, log_sum});
      }
    }
    delivery.template finish<8, 3>();
  }

  typename Tile::Shared& shared_;
  const int index_;
  Cursor<Tile::key_stages> keys_;
  Cursor<Tile::value_stages> values_;
};

}  // namespace octavo::attention::cuda::sm90
