#include "model/spec.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <tuple>

#include "core/check.h"
#include "ops/cuda/delta/limits.h"

namespace octavo::model {
namespace {

constexpr int max_size = 1 << 24;  // keeps every fused width within an int

void check_size(const char* name, std::int64_t size, int most = max_size) {
  require(size > 0 && size <= most, "model: ", name, " is ", size, ", outside 1 to ", most);
}

void check_number(const char* name, float value) {
  require(std::isfinite(value) && value >= 0, "model: ", name, " is ", value,
          ", but it must be finite and not negative");
}

void check(const RopeSpec& rope) {
  check_size("head_dim", rope.head_dim);
  require(rope.head_dim % 2 == 0, "model: head_dim is ", rope.head_dim,
          ", but RoPE turns channels in pairs");
  require(std::ssize(rope.inverse_frequencies) <= rope.head_dim / 2, "model: there are ",
          rope.inverse_frequencies.size(), " RoPE frequencies for a head_dim of ", rope.head_dim);
  for (const float frequency : rope.inverse_frequencies) check_number("a frequency", frequency);
  check_number("attention_factor", rope.attention_factor);
  for (const float scale : rope.query_scales) check_number("a query scale", scale);
  require(rope.query_scales.empty() ||
              std::ssize(rope.query_scales) * rope.query_scale_period >= rope.max_positions,
          "model: query_scales do not cover ", rope.max_positions, " positions");
}

void check(const AttentionSpec& attention, const ModelSpec& model) {
  check_size("heads", attention.heads);
  check_size("kv_heads", attention.kv_heads);
  check_size("heads x head_dim", std::int64_t{attention.heads} * attention.head_dim);
  require(attention.heads % attention.kv_heads == 0, "model: heads is ", attention.heads,
          ", which is not a multiple of the ", attention.kv_heads, " KV heads");
  require(attention.rope >= 0 && attention.rope < std::ssize(model.ropes) &&
              model.ropes[attention.rope].head_dim == attention.head_dim,
          "model: there is no rope ", attention.rope, " with a head_dim of ", attention.head_dim);
  require(attention.window >= 0, "model: a layer's window is ", attention.window,
          "; give the number of keys a token sees, or 0 for all");
  check_number("softmax_scale", attention.softmax_scale.value_or(1));
  check_number("soft_cap", attention.soft_cap);
  require(attention.kv_layer || !attention.q_norm == !attention.k_norm,
          "model: q_norm and k_norm must come together");
  require(!attention.kv_layer || !(attention.k_norm || attention.norms_span_heads),
          "model: a layer with a kv_layer can have neither k_norm nor norms_span_heads");
  require(attention.q_norm || !attention.norms_span_heads, "model: norms_span_heads needs norms");
  require(!attention.is_gated || !attention.norms_span_heads,
          "model: gated attention cannot have norms_span_heads");
}

void check(const DeltaSpec& spec, const ModelSpec& /*model*/) {
  const ops::DeltaShape& shape = spec.shape;
  check_size("the delta rule's key_heads", shape.key_heads);
  check_size("the delta rule's value_heads", shape.value_heads);
  check_size("the delta rule's key_dim", shape.key_dim, ops::max_delta_head_dim);
  check_size("the delta rule's value_dim", shape.value_dim, ops::max_delta_head_dim);
  check_size("the delta rule's taps", shape.taps, ops::max_delta_taps);
  check_size("the delta rule's value_heads x head size",
             std::int64_t{shape.value_heads} * std::max(shape.key_dim, shape.value_dim));
  require(shape.value_heads % shape.key_heads == 0, "model: the delta rule has ", shape.value_heads,
          " value heads, which is not a multiple of its ", shape.key_heads, " key heads");
  require(spec.convolution && spec.log_rates && spec.step_bias && spec.norm,
          "model: the delta rule needs its convolution, log_rates, step_bias and norm");
}

void check(const MlpSpec& mlp, const ModelSpec& /*model*/) { check_size("channels", mlp.channels); }

void check(const ExpertsSpec& spec, const ModelSpec& model) {
  check_size("the number of experts", spec.experts, ops::max_experts);
  check_size("top_k", spec.rule.top_k, std::min(spec.experts, ops::max_top_k));
  check_size("experts x channels", std::int64_t{spec.experts} * spec.channels);
  check_size("experts x hidden_size", std::int64_t{spec.experts} * model.hidden_size);
  check_number("the routing factor", spec.rule.factor);
  if (spec.clamp) {
    check_number("the clamp's limit", spec.clamp->limit);
    check_number("the clamp's slope", spec.clamp->slope);
  }
  if (spec.shared) check(*spec.shared, model);
  require(spec.shared || !spec.shared_gate, "model: shared_gate needs a shared expert");
}

void check(const ParallelSpec& spec, const ModelSpec& model) {
  check(spec.mlp, model);
  check(spec.experts, model);
}

void check(const LayerEmbeddingSpec& spec, const ModelSpec& model) {
  check_size("the width of per-layer embeddings", spec.width);
  check_size("layers x that width", std::ssize(model.layers) * spec.width);
  check_number("table_factor", spec.table_factor);
  check_number("projection_factor", spec.projection_factor);
}

/// A layer that shares keys and values runs the attention that was planned for their owner.
void check_shared_kv(const ModelSpec& model) {
  const auto shape = [](const AttentionSpec& of) {
    return std::tie(of.heads, of.kv_heads, of.rope, of.window, of.softmax_scale, of.soft_cap);
  };
  int owners = 0;
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    const auto* reader = std::get_if<AttentionSpec>(&model.layers[index].mixer);
    if (reader == nullptr || !reader->kv_layer) {
      require(owners++ == index, "model: layer ", index,
              " has a cache of its own, but follows a layer that shares one");
      continue;
    }
    const int source = *reader->kv_layer;
    const auto* owner = source >= 0 && source < owners
                            ? std::get_if<AttentionSpec>(&model.layers[source].mixer)
                            : nullptr;
    require(owner != nullptr && shape(*owner) == shape(*reader), "model: layer ", index,
            " shares the keys and values of layer ", source,
            ", which is not an earlier layer of its shape with a cache of its own");
  }
}

}  // namespace

int mixer_input_width(const ModelSpec& model) {
  return model.fusion && !model.fusion->projection ? 2 * model.hidden_size : model.hidden_size;
}

bool shares_kv(const MixerSpec& mixer) {
  const auto* attention = std::get_if<AttentionSpec>(&mixer);
  return attention != nullptr && attention->kv_layer;
}

const ExpertsSpec* experts_of(const FeedSpec& feed) {
  const auto* parallel = std::get_if<ParallelSpec>(&feed);
  return parallel != nullptr ? &parallel->experts : std::get_if<ExpertsSpec>(&feed);
}

void validate(const ModelSpec& model) {
  check_size("vocab_size", model.vocab_size);
  check_size("hidden_size", model.hidden_size);
  check_size("the number of layers", std::ssize(model.layers));
  require(model.dtype == DType::bf16 || model.dtype == DType::f16, "model: dtype is ", model.dtype,
          ", but weights are held in bfloat16 or float16");
  check_number("norm_epsilon", model.norm_epsilon);
  check_number("residual_factor", model.residual_factor);
  check_number("the embedding's factor", model.embedding.factor);
  check_number("the logits' factor", model.head.logits.factor);
  check_number("the logits' cap", model.head.logits.cap);
  for (const RopeSpec& rope : model.ropes) check(rope);
  const auto check_block = [&](const auto& block) { check(block, model); };
  for (const LayerSpec& layer : model.layers) {
    std::visit(check_block, layer.mixer);
    std::visit(check_block, layer.feed);
    require(layer.inlet.has_value() == model.layer_embedding.has_value(),
            "model: a layer_embedding and an inlet in every layer must come together");
  }
  if (model.layer_embedding) check(*model.layer_embedding, model);
  check_shared_kv(model);
  const auto attends = [](const LayerSpec& layer) {
    return std::holds_alternative<AttentionSpec>(layer.mixer);
  };
  require(std::ranges::any_of(model.layers, attends),
          "model: no layer has attention, but at least one must");
}

void validate_drafter(const ModelSpec& drafter, const ModelSpec& model) {
  validate(drafter);
  require(drafter.vocab_size == model.vocab_size, "model: the drafter's vocab_size is ",
          drafter.vocab_size, ", but the model's is ", model.vocab_size);
  for (const LayerSpec& layer : drafter.layers) {
    require(std::holds_alternative<AttentionSpec>(layer.mixer),
            "model: the drafter has recurrent layers, but a drafter may only have attention");
  }
  for (const std::int32_t token : drafter.head.tokens) {
    require(token >= 0 && token < model.vocab_size,
            "model: the drafter's head has a row for token ", token,
            ", but the model's ids run from 0 to ", model.vocab_size - 1);
  }
  if (!drafter.fusion) return;
  require(drafter.hidden_size == model.hidden_size, "model: the drafter's hidden_size is ",
          drafter.hidden_size, ", but the model's is ", model.hidden_size);
  require(drafter.layers.size() == 1, "model: the drafter has ", drafter.layers.size(),
          " layers, but a draft head must have one");
  for (const int tap : drafter.fusion->taps) {
    require(tap >= 0 && tap < std::ssize(model.layers), "model: the drafter reads layer ", tap,
            ", but the model's layers run from 0 to ", model.layers.size() - 1);
  }
}

void validate_device(const ModelSpec& model, Device device) {
  if (!device.is_cuda()) return;
  for (const RopeSpec& rope : model.ropes) {
    require(rope.head_dim % 16 == 0, "model: head_dim is ", rope.head_dim,
            ", but on a GPU it must be a multiple of 16; use the CPU");
  }
  for (const LayerSpec& layer : model.layers) {
    if (const auto* delta = std::get_if<DeltaSpec>(&layer.mixer))
      ops::cuda::delta::check_shape(delta->shape, "model");
    const auto* feed = experts_of(layer.feed);
    require(feed == nullptr || feed->experts > 1,
            "model: a layer has one expert, but on a GPU it needs two or more; use the CPU");
  }
}

}  // namespace octavo::model
