#include "model/mixer.h"

#include "model/delta_mixer.h"

namespace octavo::model {
namespace {

/// The rows of so many heads.
Section heads_section(int heads, int head_dim, Shard shard, std::span<const int> order = {}) {
  return {.rows = heads * head_dim,
          .share = shard.share_of(heads) * head_dim,
          .order = order,
          .turn = head_dim};
}

class Attention final : public Mixer {
 public:
  Attention(const AttentionSpec& spec, const ModelSpec& model, Shard shard, WeightSource& source)
      : head_dim_(spec.head_dim),
        rope_(spec.rope),
        norm_epsilon_(model.norm_epsilon),
        norms_span_heads_(spec.norms_span_heads),
        norms_values_(spec.norms_values),
        is_gated_(spec.is_gated),
        kv_layer_(spec.kv_layer) {
    const int hidden = model.hidden_size;
    const std::vector<int> order = channel_order(model.ropes[spec.rope]);
    const Section q = heads_section(spec.heads, head_dim_, shard, order);
    const Section k = heads_section(spec.kv_heads, head_dim_, shard, order);
    const Section v = heads_section(spec.kv_heads, head_dim_, shard);
    const Section one_head{.rows = head_dim_, .order = order};
    const Section gate = heads_section(spec.heads, head_dim_, shard);
    Sections sections = is_gated_ ? Sections{q, gate, k, v} : Sections{q, k, v};
    if (kv_layer_) sections.resize(sections.size() - 2);

    qkv_ = source.matrix(spec.qkv, {.sections = sections, .columns = mixer_input_width(model)});
    qkv_bias_ = source.bias(spec.qkv_bias, sections);
    q_norm_ = source.gains(spec.q_norm, {norms_span_heads_ ? q : one_head});
    k_norm_ = source.gains(spec.k_norm, {norms_span_heads_ ? k : one_head});
    sinks_ = source.bias(spec.sinks, {heads_section(spec.heads, 1, shard)});
    out_ = source.matrix(spec.out,
                         {.sections = {{hidden}}, .columns = q.rows, .column_share = q.share});
    if (shard.is_first()) out_bias_ = source.bias(spec.out_bias, {{hidden}});
  }

  const ops::Matrix& first_matrix() const override { return *qkv_; }
  const ops::Matrix& out() const override { return *out_; }
  TensorView out_bias() const override { return out_bias_; }

  ops::ScratchNeed need(const ops::Ops& ops, std::int64_t tokens) const override {
    const int columns = norms_span_heads_ ? ops::mean_square_columns : 0;
    return ops.linear_need(*qkv_, tokens) +
           ops::ScratchNeed::of_tensor(DType::f32, tokens, columns);
  }

  void mix(const ops::Operand& x, const TensorView& mixed, const MixerPass& pass) const override {
    const Rank& rank = pass.rank;
    const int layer = pass.first_layer + kv_layer_.value_or(pass.layer);
    const auto width = static_cast<int>(mixed.shape[1]);
    const ops::Result qkv = rank.ops.linear(x, *qkv_, {.bias = qkv_bias_}, pass.scratch);
    rank.ops.rope_append(
        {.qkv = qkv,
         .q_norm = q_norm_,
         .k_norm = k_norm_,
         .mean_squares = norms_span_heads_ ? mean_squares(qkv, pass) : TensorView{},
         .norm_epsilon = norm_epsilon_,
         .rotations = pass.ropes[rope_].rotations,
         .pair_distance = pass.ropes[rope_].pair_distance,
         .query_scales = pass.ropes[rope_].query_scales,
         .mixes_keys = pass.cache.mixes_keys(layer),
         .positions = pass.inputs.positions,
         .slots = pass.cache.slots(layer, pass.inputs.slots),
         .cache = pass.cache.layer(layer),
         .saturated = pass.cache.saturated(layer),
         .norms_values = norms_values_,
         .is_query_only = kv_layer_.has_value(),
         .gate_width = is_gated_ ? width : 0});
    const TensorView q = qkv.elements.slice(1, 0, width);
    pass.cache.attend(layer, q.split_last(head_dim_), mixed.split_last(head_dim_), sinks_,
                      rank.stream);
    if (is_gated_)
      rank.ops.gate({.gates = qkv.elements.slice(1, width, width), .values = mixed, .out = mixed});
  }

 private:
  /// Over all ranks' heads: the mean of their means, since their shares are equal.
  TensorView mean_squares(const ops::Result& qkv, const MixerPass& pass) const {
    const Rank& rank = pass.rank;
    const int ranks = rank.communicator.size();
    const TensorView means =
        pass.scratch.tensor(DType::f32, qkv.elements.shape[0], ops::mean_square_columns);
    rank.ops.mean_squares(qkv, q_norm_.shape[0], k_norm_.shape[0], 1.0F / ranks, means);
    if (ranks > 1) rank.communicator.all_reduce(means, rank.stream);
    return means;
  }

  int head_dim_;
  int rope_;
  float norm_epsilon_;
  bool norms_span_heads_;
  bool norms_values_;
  bool is_gated_;
  std::optional<int> kv_layer_;
  std::unique_ptr<ops::Matrix> qkv_;
  device::Tensor qkv_bias_;
  device::Tensor q_norm_;
  device::Tensor k_norm_;
  device::Tensor sinks_;
  std::unique_ptr<ops::Matrix> out_;
  device::Tensor out_bias_;
};

std::unique_ptr<Mixer> make(const AttentionSpec& spec, const ModelSpec& model, Shard shard,
                            WeightSource& source) {
  return std::make_unique<Attention>(spec, model, shard, source);
}

std::unique_ptr<Mixer> make(const DeltaSpec& spec, const ModelSpec& model, Shard shard,
                            WeightSource& source) {
  return make_delta_mixer(spec, model, shard, source);
}

CacheNeed cache_need(const DeltaSpec& spec, Shard shard) {
  return StateNeed{.bytes = share_of(spec.shape, shard).block_floats() * sizeof(float)};
}

CacheNeed cache_need(const AttentionSpec& spec, Shard shard) {
  return KvNeed{.heads = shard.share_of(spec.heads).count,
                .kv_heads = shard.share_of(spec.kv_heads),
                .all_kv_heads = spec.kv_heads,
                .is_repeat = shard.rank % std::max(1, shard.ranks / spec.kv_heads) != 0,
                .head_dim = spec.head_dim,
                .window = spec.window,
                .softmax_scale = spec.softmax_scale,
                .soft_cap = spec.soft_cap};
}

}  // namespace

std::unique_ptr<Mixer> make_mixer(const MixerSpec& spec, const ModelSpec& model, Shard shard,
                                  WeightSource& source) {
  return std::visit([&](const auto& kind) { return make(kind, model, shard, source); }, spec);
}

std::vector<CacheNeed> cache_needs(const ModelSpec& model, Shard shard) {
  std::vector<CacheNeed> needs;
  needs.reserve(model.layers.size());
  for (const LayerSpec& layer : model.layers) {
    if (shares_kv(layer.mixer)) break;
    needs.push_back(
        std::visit([&](const auto& kind) { return cache_need(kind, shard); }, layer.mixer));
  }
  return needs;
}

}  // namespace octavo::model
