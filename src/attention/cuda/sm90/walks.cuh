#pragma once

// A consumer's two ways through a task's keys, of which there is at least one.

#include "attention/cuda/sm90/intake.cuh"

namespace octavo::attention::cuda::sm90 {

template <class Tile>
using ConsumerRows = Softmax<2, Tile::head_dim / 4, 0b00011>;

/// With 16-bit weights, which the tensor cores add straight to the sums. While one consumer has
/// them, for a step's sums and the next step's scores, the other makes its weights.
template <class Tile>
class DirectWalk {
 public:
  __device__ __forceinline__ DirectWalk(Intake<Tile>& intake, ConsumerRows<Tile>& softmax)
      : intake_(intake), softmax_(softmax) {}

  __device__ __forceinline__ void attend(const Task& task) {
    const KeyRange keys = task.piece.keys;
    const KeyRange plain = task.plain_keys<Tile::scoring>(0, consumer_rows);
    Scores scores;

    intake_.await_keys();
    intake_.await_turn();
    intake_.start_scores(scores);
    intake_.pass_turn();
    for (int key = keys.begin;;) {
      intake_.template finish_scores<0>(scores, softmax_.scales, task, key, plain);
      softmax_.weigh_hopefully(scores, key == keys.begin, [&](const Scores& made) { pack(made); });
      key += Tile::key_step;
      if (key >= keys.end) break;

      intake_.await_keys();
      intake_.await_turn();
      start_sums();
      intake_.start_scores(scores);
      intake_.pass_turn();
      await_products<1>(softmax_.sums);
      intake_.release_values();
    }
    intake_.await_values();
    start_sums();
    await_products<0>(softmax_.sums);
    intake_.release_values();
  }

 private:
  static constexpr DType math = Tile::Values::used;
  using Scores = typename Intake<Tile>::Scores;

  __device__ __forceinline__ void pack(const Scores& weights) {
#pragma unroll
    for (int key = 0; key < Tile::key_step; key += 16) {
      weights_[key / 16] = pack_weights<math>(weights, 0, key);
      pin(weights_[key / 16]);
    }
  }

  __device__ __forceinline__ void start_sums() {
    using Layout = typename Tile::Values::Layout;
    const MatrixDescriptor<Layout> values(intake_.values());
    pin(softmax_.sums);
    begin_products();
#pragma unroll
    for (int key = 0; key < Tile::key_step; key += 16) {
      multiply_registers<math, 0>(weights_[key / 16], values.rows_from(key), softmax_.sums);
      if constexpr (Tile::head_dim > 128) {
        const MatrixDescriptor<Layout> upper(intake_.values() + 2 * Layout::panel_bytes);
        multiply_registers<math, 32>(weights_[key / 16], upper.rows_from(key), softmax_.sums);
      }
    }
    commit_products();
  }

  Intake<Tile>& intake_;
  ConsumerRows<Tile>& softmax_;
  Fragment weights_[Tile::key_step / 16];
};

/// With FP8 weights. The tensor cores keep few bits of their sums, so each step is summed apart,
/// and added in FP32 while the next step's scores are made. Taking turns at the scores keeps the
/// consumers' exponentials from meeting.
template <class Tile>
class Fp8Walk {
 public:
  __device__ __forceinline__ Fp8Walk(Intake<Tile>& intake, ConsumerRows<Tile>& softmax)
      : intake_(intake), softmax_(softmax) {}

  __device__ __forceinline__ void attend(const Task& task) {
    const KeyRange keys = task.piece.keys;
    const KeyRange plain = task.plain_keys<Tile::scoring>(0, consumer_rows);
    Scores scores;
    Part part;
    Bases bases;

    intake_.await_keys();
    intake_.await_turn();
    intake_.start_scores(scores);
    for (int key = keys.begin;;) {
      intake_.template finish_scores<0>(scores, softmax_.scales, task, key, plain);
      intake_.pass_turn();
      bases = softmax_.set_apart(scores);
      start_sums(scores, bases, part);
      key += Tile::key_step;
      if (key >= keys.end) break;

      intake_.await_keys();
      intake_.await_turn();
      await_products<0>(part);
      intake_.start_scores(scores);
      intake_.release_values();
      softmax_.add_apart(part, bases);
      pin(softmax_.sums);
    }
    await_products<0>(part);
    intake_.release_values();
    softmax_.add_apart(part, bases);
  }

 private:
  using Scores = typename Intake<Tile>::Scores;
  using Bases = typename ConsumerRows<Tile>::Bases;
  using Part = float[2][(Tile::head_dim + total_channels) / 4];

  /// The weights of the 32 keys from `key` on, as the A operand of their product with V.
  __device__ __forceinline__ Fragment weigh(const Scores& scores, const Bases& bases,
                                            int key) const {
    float weights[2][8];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        weights[r][k] = softmax_.weight(scores[r][key / 4 + k], r, bases.of[r]);
      }
    }
    const auto& [top, bottom] = weights;
    return {{pack_e4m3(top), pack_e4m3(bottom), pack_e4m3(top + 4), pack_e4m3(bottom + 4)}};
  }

  /// Each product starts as soon as it has its weights, and runs while the next ones are made.
  __device__ __forceinline__ void start_sums(const Scores& scores, const Bases& bases,
                                             Part& part) const {
    const MatrixDescriptor<typename Tile::Values::Layout> values(intake_.values());
#pragma unroll
    for (int key = 0; key < Tile::key_step; key += 32) {
      Fragment weights = weigh(scores, bases, key);
      pin(weights);
      begin_products();
      if (key == 0) {
        multiply_fp8_registers<false>(weights, values.columns_from(key), part);
      } else {
        multiply_fp8_registers<true>(weights, values.columns_from(key), part);
      }
    }
    commit_products();
  }

  Intake<Tile>& intake_;
  ConsumerRows<Tile>& softmax_;
};

}  // namespace octavo::attention::cuda::sm90
