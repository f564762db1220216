#include "model/delta_mixer.h"

namespace octavo::model {
namespace {

class Delta final : public Mixer {
 public:
  Delta(const DeltaSpec& spec, const ModelSpec& model, Shard shard, WeightSource& source)
      : shape_(share_of(spec.shape, shard)), norm_epsilon_(model.norm_epsilon) {
    const int hidden = model.hidden_size;
    const int key_heads = spec.shape.key_heads;
    const auto by_key_head = [&](int rows) {
      const int each = rows / key_heads;
      return Section{.rows = rows, .share = shard.share_of(key_heads) * each, .turn = each};
    };
    const Section keys = by_key_head(spec.shape.key_width());
    const Section values = by_key_head(spec.shape.value_width());
    const Section heads = by_key_head(spec.shape.value_heads);

    qkvz_ = source.matrix(spec.qkvz, {.sections = {keys, keys, values, values}, .columns = hidden});
    ba_ = source.matrix(spec.ba, {.sections = {heads, heads}, .columns = hidden});
    convolution_ = source.convolution(spec.convolution, {keys, keys, values}, shape_.taps);
    log_rates_ = source.bias(spec.log_rates, {heads});
    step_bias_ = source.bias(spec.step_bias, {heads});
    gains_ = source.gains(spec.norm, {{shape_.value_dim}});
    out_ = source.matrix(
        spec.out, {.sections = {{hidden}}, .columns = values.rows, .column_share = values.share});
  }

  const ops::Matrix& first_matrix() const override { return *qkvz_; }
  /// Quantised checkpoints keep `ba` in 16 bits.
  ops::InputFormat input() const override {
    ops::InputFormat format = qkvz_->input();
    format.keeps_plain = true;
    return format;
  }
  const ops::Matrix& out() const override { return *out_; }
  TensorView out_bias() const override { return {}; }

  ops::ScratchNeed need(const ops::Ops& ops, std::int64_t tokens) const override {
    return ops::ScratchNeed::of_tensor(ops.activation_dtype(), tokens, qkvz_->shape().columns) +
           ops.linear_need(*qkvz_, tokens) + ops.linear_need(*ba_, tokens) +
           ops.delta_need(shape_, tokens);
  }

  void mix(const ops::Operand& x, const TensorView& mixed, const MixerPass& pass) const override {
    ops::Ops& ops = pass.rank.ops;
    const LayerStates states = pass.cache.states(pass.first_layer + pass.layer, pass.inputs.states);
    // The small GEMM comes first, so that it runs while a GPU prefetches the large one's weights.
    const TensorView plain = x.plain ? x.plain : x.elements;
    const ops::Result ba = ops.round_and_linear(plain, *ba_, {}, pass.scratch);
    const ops::Result qkvz = ops.linear(x, *qkvz_, {}, pass.scratch);
    ops.delta_rule({.shape = shape_,
                    .qkvz = qkvz,
                    .ba = ba,
                    .convolution = convolution_,
                    .log_rates = log_rates_,
                    .step_bias = step_bias_,
                    .gains = gains_,
                    .norm_epsilon = norm_epsilon_,
                    .requests = {.first_rows = states.first_rows,
                                 .counts = states.counts,
                                 .reads = states.reads,
                                 .writes = states.writes,
                                 .drafts = pass.inputs.states.drafts,
                                 .accepted = pass.inputs.states.accepted},
                    .blocks = states.blocks,
                    .out = mixed},
                   pass.scratch);
  }

 private:
  ops::DeltaShape shape_;
  float norm_epsilon_;
  std::unique_ptr<ops::Matrix> qkvz_;
  std::unique_ptr<ops::Matrix> ba_;
  device::Tensor convolution_;
  device::Tensor log_rates_;
  device::Tensor step_bias_;
  device::Tensor gains_;
  std::unique_ptr<ops::Matrix> out_;
};

}  // namespace

ops::DeltaShape share_of(const ops::DeltaShape& whole, Shard shard) {
  ops::DeltaShape share = whole;
  share.key_heads /= shard.ranks;
  share.value_heads /= shard.ranks;
  return share;
}

std::unique_ptr<Mixer> make_delta_mixer(const DeltaSpec& spec, const ModelSpec& model, Shard shard,
                                        WeightSource& source) {
  return std::make_unique<Delta>(spec, model, shard, source);
}

}  // namespace octavo::model
