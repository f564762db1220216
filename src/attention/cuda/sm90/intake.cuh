#pragma once

#include "attention/cuda/scores.cuh"
#include "attention/cuda/sm90/pipeline.cuh"
#include "attention/cuda/softmax.cuh"
#include "device/cuda/sm90/wgmma.cuh"

namespace octavo::attention::cuda::sm90 {

/// The consumer's row that is this thread's r-th.
__device__ __forceinline__ int row_of(int r) {
  return thread_index() / warp_size * 16 + 8 * r + lane_index() / 4;
}

/// One consumer's end of the rings, which gives it each step's scores and values.
template <class Tile>
class Intake {
 public:
  using Scores = float[2][Tile::key_step / 4];

  __device__ __forceinline__ Intake(typename Tile::Shared& shared, int consumer)
      : shared_(shared), consumer_(consumer) {
    if (consumer == 1) pass_turn();
  }

  /// The two consumers take turns, on hardware barriers 4 and 5.
  __device__ __forceinline__ void await_turn() const { sync_two_groups(4 + consumer_); }
  __device__ __forceinline__ void pass_turn() const { arrive_for_two_groups(5 - consumer_); }

  /// A step's keys come after the previous step's values, so this awaits those too. With FP8 sums
  /// it awaits the step's own values, which are never awaited apart.
  __device__ __forceinline__ void await_keys() const { await(shared_.key_barriers, keys_); }
  __device__ __forceinline__ void await_values() const {
    static_assert(!Tile::fp8_sums);
    await(shared_.value_barriers, values_);
  }

  __device__ __forceinline__ void start_scores(Scores& scores) const {
    using Keys = typename Tile::Keys;
    const MatrixDescriptor<typename Tile::Queries::Layout> queries(shared_.queries[consumer_].rows);
    const MatrixDescriptor<typename Keys::Layout> keys(shared_.keys.stage(keys_.stage));
    begin_products();
    multiply_shared<Keys::used, false>(queries.columns_from(0), keys.columns_from(0), scores);
#pragma unroll
    for (int byte = 32; byte < Tile::head_dim * size_of(Keys::used); byte += 32) {
      multiply_shared<Keys::used, true>(queries.columns_from(byte), keys.columns_from(byte),
                                        scores);
    }
    commit_products();
  }

  /// Waits for the scores of the step from `key` on, after which `Later` groups of products were
  /// started. Then frees its keys, and shapes the scores unless they all lie in `plain`.
  template <int Later>
  __device__ __forceinline__ void finish_scores(Scores& scores, const float (&scales)[2],
                                                const Task& task, int key, KeyRange plain) {
    await_products<Later>(scores);
    release(shared_.key_barriers, keys_);
    if (key < plain.begin || key + Tile::key_step > plain.end) {
      shape_scores<Tile::scoring, 2>(scores, scales, task, row_of,
                                     key + accumulator_column(lane_index(), 0));
    }
  }

  /// Lets a step pass, for a consumer that has no rows.
  __device__ __forceinline__ void skip_step() {
    await_keys();
    await_turn();
    pass_turn();
    release(shared_.key_barriers, keys_);
    await_values();
    release_values();
  }

  __device__ __forceinline__ const std::byte* values() const {
    return shared_.values.stage(values_.stage);
  }
  __device__ __forceinline__ void release_values() { release(shared_.value_barriers, values_); }

 private:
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

  typename Tile::Shared& shared_;
  const int consumer_;
  Cursor<Tile::Keys::stages> keys_;
  Cursor<Tile::Values::stages> values_;
};

}  // namespace octavo::attention::cuda::sm90
