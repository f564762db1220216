#pragma once

// A consumer's two ways through a task's keys, of which there is at least one.

#include "attention/cuda/sm90/fp8_weights.cuh"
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
    const Operand<Layout> values(intake_.values());
    pin(softmax_.sums);
    begin_products();
#pragma unroll
    for (int key = 0; key < Tile::key_step; key += 16) {
      multiply_registers<math, 0>(weights_[key / 16], values.rows_from(key), softmax_.sums);
      if constexpr (Tile::head_dim > 128) {
        const Operand<Layout> upper(intake_.values() + 2 * Layout::panel_bytes);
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
/// and added in FP32 while the next step's scores are made. Those are FP16, which leaves the
/// registers to make a step's weights while the previous step is summed.
template <class Tile>
class Fp8Walk {
 public:
  __device__ __forceinline__ Fp8Walk(Intake<Tile>& intake, ConsumerRows<Tile>& softmax)
      : intake_(intake), softmax_(softmax) {}

  __device__ __forceinline__ void attend(const Task& task) {
    const KeyRange keys = task.piece.keys;
    const KeyRange plain = task.plain_keys<Tile::scoring>(0, consumer_rows);
    Scores scores;
    Part part = {};
    Bases earlier = {-INFINITY, -INFINITY};  // those of `part`

    intake_.await_keys();
    intake_.await_turn();
    intake_.start_scores(scores);
    intake_.template finish_scores<0>(scores, softmax_.scales, task, keys.begin, plain);
    intake_.pass_turn();
    Bases bases = weigh_apart(scores, softmax_);
    Weights weights = pack(scores);
    int key = keys.begin + Tile::key_step;
    if (key < keys.end) intake_.await_keys();
    while (key < keys.end) {
      intake_.await_turn();
      intake_.start_scores(scores);
      softmax_.add_apart(part, earlier);
      pin(softmax_.sums);
      start_sums(weights, part);
      intake_.template finish_scores<1>(scores, softmax_.scales, task, key, plain);
      intake_.pass_turn();
      earlier = bases;
      bases = weigh_apart(scores, softmax_);
      pin(scores);
      key += Tile::key_step;
      // Here, it also keeps the assembler from awaiting the sums before it makes the weights.
      if (key < keys.end) intake_.await_keys();
      await_products<0>(part);
      intake_.release_values();
      weights = pack(scores);  // no sooner: the products were reading these registers
    }
    softmax_.add_apart(part, earlier);
    intake_.await_values();
    start_sums(weights, part);
    await_products<0>(part);
    intake_.release_values();
    softmax_.add_apart(part, bases);
  }

 private:
  using Scores = typename Intake<Tile>::Scores;
  using Bases = typename ConsumerRows<Tile>::Bases;
  using Part = float[2][(Tile::head_dim + total_channels) / 4];
  struct Weights {
    Fragment of[Tile::key_step / 32];
  };

  __device__ __forceinline__ static Weights pack(const Scores& weights) {
    Weights packed;
#pragma unroll
    for (int key = 0; key < Tile::key_step; key += 32) {
      const __half2* top = &weights[0][key / 8];
      const __half2* bottom = &weights[1][key / 8];
      packed.of[key / 32] = {{pack_codes(top[0], top[1]), pack_codes(bottom[0], bottom[1]),
                              pack_codes(top[2], top[3]), pack_codes(bottom[2], bottom[3])}};
      pin(packed.of[key / 32]);
    }
    return packed;
  }

  __device__ __forceinline__ void start_sums(const Weights& weights, Part& part) const {
    const Operand<typename Tile::Values::Layout> values(intake_.values());
    begin_products();
    multiply_fp8_registers<false>(weights.of[0], values.columns_from(0), part);
#pragma unroll
    for (int key = 32; key < Tile::key_step; key += 32) {
      multiply_fp8_registers<true>(weights.of[key / 32], values.columns_from(key), part);
    }
    commit_products();
  }

  Intake<Tile>& intake_;
  ConsumerRows<Tile>& softmax_;
};

}  // namespace octavo::attention::cuda::sm90
