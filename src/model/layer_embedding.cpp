#include "model/layer_embedding.h"

namespace octavo::model {

LayerEmbedding::LayerEmbedding(const LayerEmbeddingSpec& spec, const ModelSpec& model,
                               WeightSource& source)
    : width_(spec.width),
      table_factor_(spec.table_factor),
      projection_factor_(spec.projection_factor),
      norm_epsilon_(model.norm_epsilon) {
  const int all = width_ * static_cast<int>(model.layers.size());
  table_ = source.matrix(spec.table, {.sections = {{model.vocab_size}},
                                      .columns = all,
                                      .holder = Holder::first_rank,
                                      .is_read_by_row = true});
  projection_ = source.matrix(
      spec.projection,
      {.sections = {{all}}, .columns = model.hidden_size, .holder = Holder::first_rank});
  norm_ = source.gains(spec.norm, {{width_}});
}

ops::ScratchNeed LayerEmbedding::need(const ops::Ops& ops, std::int64_t tokens) const {
  return ops.linear_need(*projection_, tokens);
}

void LayerEmbedding::embed(ops::Ops& ops, const TensorView& tokens, const TensorView& x,
                           const TensorView& out, ops::Scratch& scratch) const {
  const TensorView projected = ops.settle(ops.round_and_linear(x, *projection_, {}, scratch));
  const TensorView by_layer = TensorView::dense(projected.data, projected.dtype, projected.device,
                                                {projected.elements() / width_, width_});
  ops.norm({.update = {by_layer},
            .factor = projection_factor_,
            .gains = norm_,
            .epsilon = norm_epsilon_},
           {by_layer});
  ops.embed(*table_, tokens, table_factor_, out);
  ops.norm({.residual = out, .update = {projected}}, {projected});  // only adds them
}

Inlet::Inlet(const InletSpec& spec, int hidden_size, int width, WeightSource& source)
    : activation_(spec.activation) {
  const auto whole = [](int rows, int columns) {
    return Layout{.sections = {{rows}}, .columns = columns, .holder = Holder::every_rank};
  };
  gate_ = source.matrix(spec.gate, whole(width, hidden_size));
  out_ = source.matrix(spec.out, whole(hidden_size, width));
  after_ = source.gains(spec.after, {{hidden_size}});
}

ops::ScratchNeed Inlet::need(const ops::Ops& ops, std::int64_t tokens) const {
  return ops.linear_need(*gate_, tokens) + ops.linear_need(*out_, tokens);
}

ops::Result Inlet::run(ops::Ops& ops, const ops::Norm& input, const TensorView& embeddings,
                       ops::Scratch& scratch) const {
  const ops::Operand x =
      scratch.operand(gate_->input(), input.residual.shape[0], input.residual.shape[1]);
  ops.norm(input, x);
  const TensorView gates = ops.settle(ops.linear(x, *gate_, {}, scratch));
  ops.gate({.activation = activation_, .gates = gates, .values = embeddings, .out = gates});
  return ops.round_and_linear(gates, *out_, {}, scratch);
}

}  // namespace octavo::model
