#include "model/decoder.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/integer.h"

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
      rotations_(make_rotations(config, rank, max_positions)),
      operand_bytes_(rank.ops.reserve_operands(max_tokens)) {
  const Shard shard(config, rank.communicator.rank(), rank.communicator.size());
  const auto activation = [&](int width) {
    return device::Tensor(rank.driver, rank.ops.activation_dtype(),
                          {round_up(max_tokens, ops::row_multiple), width});
  };
  residual_ = activation(config.hidden_size);
  hidden_ = activation(config.hidden_size);
  qkv_ = activation((shard.heads.count + 2 * shard.kv_heads.count) * config.head_dim);
  attended_ = activation(shard.heads.count * config.head_dim);
  gate_up_ = activation(2 * shard.channels.count);
  gated_ = activation(shard.channels.count);
  for (const LayerWeights& layer : weights_.layers) layer.attention_out->precede(*layer.gate_up);
}

bool Decoder::forward(const Inputs& inputs, Cache& cache, const KeepGoing& keep_going) {
  const std::int64_t tokens = inputs.tokens.shape[0];
  const Flow flow{.residual = residual_.slice(0, 0, tokens), .hidden = hidden_.slice(0, 0, tokens)};
  embed(inputs.tokens, flow.residual);
  ops::Result update;
  for (int index = 0; keep_going(); ++index) {
    const TensorView attended = attend(index, flow, update, inputs, cache);
    if (index == config_.num_layers - 1) return true;
    update = feed_forward(weights_.layers[index], flow, attended);
  }
  return false;
}

void Decoder::finish(const TensorView& rows) {
  const std::int64_t count = rows.shape[0];
  if (count == 0) return;
  // Rows cannot be gathered in place, so they move to buffers that attention is done with.
  const Flow flow{.residual = hidden_.slice(0, 0, count), .hidden = residual_.slice(0, 0, count)};
  const TensorView attended =
      TensorView::dense(qkv_.data, qkv_.dtype, qkv_.device, {count, attended_.shape[1]});
  rank_.ops.gather_rows(residual_, rows, flow.residual);
  rank_.ops.gather_rows(attended_, rows, attended);
  const ops::Result update = feed_forward(weights_.layers.back(), flow, attended);
  rank_.ops.add_and_norm(flow.residual, update, weights_.final_norm, config_.norm_epsilon,
                         flow.hidden);
}

void Decoder::embed(const TensorView& tokens, const TensorView& out) {
  if (weights_.embedding) {
    rank_.ops.embed(*weights_.embedding, tokens, out);
  } else {
    rank_.driver.fill(out.data, 0, out.elements() * size_of(out.dtype), rank_.stream);
  }
  if (rank_.communicator.size() > 1) rank_.communicator.all_reduce(out, rank_.stream);
}

TensorView Decoder::attend(int index, const Flow& flow, const ops::Result& update,
                           const Inputs& inputs, Cache& cache) {
  const LayerWeights& layer = weights_.layers[index];
  const std::int64_t tokens = inputs.tokens.shape[0];
  const TensorView attended = attended_.slice(0, 0, tokens);

  const ops::Operand normed = add_and_norm(flow, update, layer.attention_norm, *layer.qkv);
  const ops::Result qkv = rank_.ops.linear(normed, *layer.qkv, qkv_.slice(0, 0, tokens));
  rank_.ops.rope_and_append({.qkv = qkv,
                             .bias = layer.qkv_bias,
                             .q_norm = layer.q_norm,
                             .k_norm = layer.k_norm,
                             .norm_epsilon = config_.norm_epsilon,
                             .rotations = rotations_,
                             .mixes_keys = cache.mixes_keys(index),
                             .positions = inputs.positions,
                             .slots = inputs.slots,
                             .cache = cache.layer(index),
                             .saturated = cache.saturation().counters(index)});
  cache.attend(index, qkv.slice(1, 0, attended.shape[1]).split_last(config_.head_dim),
               attended.split_last(config_.head_dim), rank_.stream);
  return attended;
}

ops::Result Decoder::feed_forward(const LayerWeights& layer, const Flow& flow,
                                  const TensorView& attended) {
  const std::int64_t tokens = attended.shape[0];
  const ops::Operand rounded = rank_.ops.round_for(*layer.attention_out, attended);
  const ops::Result update = make_update(flow, rounded, *layer.attention_out);

  const ops::Operand normed = add_and_norm(flow, update, layer.mlp_norm, *layer.gate_up);
  const ops::Operand gated = rank_.ops.operand_for(*layer.down, gated_.slice(0, 0, tokens));
  rank_.ops.gated_linear(normed, *layer.gate_up, gate_up_.slice(0, 0, tokens), gated);
  return make_update(flow, gated, *layer.down);
}

ops::Operand Decoder::add_and_norm(const Flow& flow, const ops::Result& update,
                                   const TensorView& gains, const ops::Matrix& weights) {
  const ops::Operand normed = rank_.ops.operand_for(weights, flow.hidden);
  rank_.ops.add_and_norm(flow.residual, update, gains, config_.norm_epsilon, normed);
  return normed;
}

ops::Result Decoder::make_update(const Flow& flow, const ops::Operand& x,
                                 const ops::Matrix& weights) {
  if (rank_.communicator.size() == 1) {
    return rank_.ops.linear_update(x, weights, flow.hidden, flow.residual);
  }
  // Each rank has scales of its own.
  const TensorView sum = rank_.ops.settle(rank_.ops.linear(x, weights, flow.hidden));
  rank_.communicator.all_reduce(sum, rank_.stream);
  return sum;
}

void Decoder::project(const TensorView& states, const TensorView& out) {
  rank_.ops.linear(states, weights_.head ? *weights_.head : *weights_.embedding, out);
}

std::string Decoder::weight_kinds() const {
  std::set<std::string_view> kinds;
  for (const LayerWeights& layer : weights_.layers) {
    kinds.insert({layer.qkv->kind(), layer.attention_out->kind(), layer.gate_up->kind(),
                  layer.down->kind()});
  }
  std::string text;
  for (const std::string_view kind : kinds) text += concat(text.empty() ? "" : " and ", kind);
  return text;
}

std::size_t Decoder::activation_bytes() const {
  return rotations_.bytes() + operand_bytes_ + residual_.bytes() + hidden_.bytes() + qkv_.bytes() +
         attended_.bytes() + gate_up_.bytes() + gated_.bytes();
}

}  // namespace octavo::model
