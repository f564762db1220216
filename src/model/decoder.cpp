#include "model/decoder.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace octavo::model {
namespace {

/// Angles are rounded to float32, as they were when the models were trained.
device::Tensor make_rotations(const ModelConfig& config, const Rank& rank, int positions) {
  constexpr int slab = 4096;  // positions a copy, so that the host never holds the whole table
  const int half = config.head_dim / 2;
  device::Tensor table(rank.driver, DType::f32, {positions, config.head_dim});
  std::vector<float> values(std::size_t{slab} * config.head_dim);
  for (int first = 0; first < positions; first += slab) {
    const int count = std::min(slab, positions - first);
    float* row = values.data();
    for (int position = first; position < first + count; ++position, row += config.head_dim) {
      for (int i = 0; i < half; ++i) {
        const float angle = static_cast<float>(position) * config.rope_inverse_frequencies[i];
        row[i] = std::cos(angle) * config.rope_attention_factor;
        row[half + i] = std::sin(angle) * config.rope_attention_factor;
      }
    }
    rank.driver.copy(table.slice(0, first, count).data, values.data(),
                     (row - values.data()) * sizeof(float), rank.stream);
  }
  return table;
}

}  // namespace

Decoder::Decoder(const ModelConfig& config, Weights weights, const Rank& rank, int max_tokens,
                 int max_positions)
    : config_(config),
      rank_(rank),
      weights_(std::move(weights)),
      rotations_(make_rotations(config, rank, max_positions)) {
  const Shard shard(config, rank.communicator.rank(), rank.communicator.size());
  const auto activation = [&](int width) {
    return device::Tensor(rank.driver, rank.ops.activation_dtype(), {max_tokens, width});
  };
  residual_ = activation(config.hidden_size);
  hidden_ = activation(config.hidden_size);
  qkv_ = activation((shard.heads.count + 2 * shard.kv_heads.count) * config.head_dim);
  attended_ = activation(shard.heads.count * config.head_dim);
  gate_up_ = activation(2 * shard.channels.count);
  gated_ = activation(shard.channels.count);
}

bool Decoder::forward(const Inputs& inputs, Cache& cache, const KeepGoing& keep_going) {
  const std::int64_t tokens = inputs.tokens.shape[0];
  const TensorView residual = residual_.slice(0, 0, tokens);
  const TensorView hidden = hidden_.slice(0, 0, tokens);
  rank_.ops.embed(*weights_.embedding, inputs.tokens, residual);
  for (int index = 0; index < config_.num_layers; ++index) {
    if (!keep_going()) return false;
    attention_block(index, inputs, cache);
    mlp_block(weights_.layers[index], tokens);
  }
  rank_.ops.add_and_norm(residual, hidden, weights_.final_norm, config_.norm_epsilon, hidden);
  return true;
}

void Decoder::attention_block(int index, const Inputs& inputs, Cache& cache) {
  const LayerWeights& layer = weights_.layers[index];
  const std::int64_t tokens = inputs.tokens.shape[0];
  const TensorView hidden = hidden_.slice(0, 0, tokens);
  const TensorView qkv = qkv_.slice(0, 0, tokens);
  const TensorView attended = attended_.slice(0, 0, tokens);

  rank_.ops.add_and_norm(residual_.slice(0, 0, tokens), index > 0 ? hidden : TensorView{},
                         layer.attention_norm, config_.norm_epsilon, hidden);
  rank_.ops.linear(hidden, *layer.qkv, qkv);
  rank_.ops.rope_and_append({.qkv = qkv,
                             .bias = layer.qkv_bias,
                             .q_norm = layer.q_norm,
                             .k_norm = layer.k_norm,
                             .norm_epsilon = config_.norm_epsilon,
                             .rotations = rotations_,
                             .positions = inputs.positions,
                             .slots = inputs.slots,
                             .cache = cache.layer(index)});
  cache.attend(index, qkv.slice(1, 0, attended.shape[1]).split_last(config_.head_dim),
               attended.split_last(config_.head_dim), rank_.stream);
  rank_.ops.linear(attended, *layer.attention_out, hidden);
  rank_.communicator.all_reduce(hidden, rank_.stream);
}

void Decoder::mlp_block(const LayerWeights& layer, std::int64_t tokens) {
  const TensorView hidden = hidden_.slice(0, 0, tokens);
  const TensorView gate_up = gate_up_.slice(0, 0, tokens);
  const TensorView gated = gated_.slice(0, 0, tokens);

  rank_.ops.add_and_norm(residual_.slice(0, 0, tokens), hidden, layer.mlp_norm,
                         config_.norm_epsilon, hidden);
  rank_.ops.linear(hidden, *layer.gate_up, gate_up);
  rank_.ops.silu_and_multiply(gate_up, gated);
  rank_.ops.linear(gated, *layer.down, hidden);
  rank_.communicator.all_reduce(hidden, rank_.stream);
}

void Decoder::logits(const TensorView& rows, const TensorView& out) {
  const TensorView gathered = residual_.slice(0, 0, rows.shape[0]);  // free since the last norm
  rank_.ops.gather_rows(hidden_, rows, gathered);
  rank_.ops.linear(gathered, weights_.head ? *weights_.head : *weights_.embedding, out);
}

std::size_t Decoder::activation_bytes() const {
  return rotations_.bytes() + residual_.bytes() + hidden_.bytes() + qkv_.bytes() +
         attended_.bytes() + gate_up_.bytes() + gated_.bytes();
}

}  // namespace octavo::model
