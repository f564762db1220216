#include "model/weights.h"

#include "core/check.h"

namespace octavo::model {
namespace {

void load_tables(const ModelSpec& model, WeightSource& source, Weights& weights) {
  if (!model.fusion || !model.fusion->borrows_embedding) {
    Layout rows = table_layout(model);
    rows.is_read_by_row = true;
    weights.embedding = source.matrix(model.embedding.table, rows);
  }
  if (model.fusion && model.fusion->borrows_head) return;
  weights.head = weights.embedding;
  if (!model.head.table && !source.packs_all()) return;
  Layout head = table_layout(model);
  if (!model.head.tokens.empty()) head.sections = {{static_cast<int>(model.head.tokens.size())}};
  weights.head = source.matrix(model.head.table.value_or(model.embedding.table), head);
}

Weights assemble(const ModelSpec& model, Shard shard, WeightSource& source) {
  const auto norm = [&](const VectorSpec& spec) {
    return source.gains(spec, {{model.hidden_size}});
  };
  const auto inlet = [&](const LayerSpec& layer) -> std::optional<Inlet> {
    if (!layer.inlet || !model.layer_embedding) return {};
    return Inlet(*layer.inlet, model.hidden_size, model.layer_embedding->width, source);
  };
  Weights weights;
  if (shard.is_first()) {
    load_tables(model, source, weights);
    if (model.layer_embedding)
      weights.layer_embedding.emplace(*model.layer_embedding, model, source);
  }
  if (model.fusion) weights.fusion.emplace(*model.fusion, model, source);
  for (const LayerSpec& layer : model.layers) {
    weights.layers.push_back({.before_mixer = norm(layer.before_mixer),
                              .mixer = make_mixer(layer.mixer, model, shard, source),
                              .after_mixer = norm(layer.after_mixer),
                              .before_feed = norm(layer.before_feed),
                              .feed = make_feed(layer.feed, model.hidden_size, shard, source),
                              .after_feed = norm(layer.after_feed),
                              .inlet = inlet(layer),
                              .scale = source.factor(layer.scale)});
  }
  weights.final_norm = norm(model.head.norm);
  weights.bytes = source.bytes();
  for (const std::string_view kind : source.kinds()) {
    weights.kinds += concat(weights.kinds.empty() ? "" : " and ", kind);
  }
  return weights;
}

}  // namespace

Layout table_layout(const ModelSpec& model) {
  return {
      .sections = {{model.vocab_size}}, .columns = model.hidden_size, .holder = Holder::first_rank};
}

std::size_t survey_weights(const ModelSpec& model, Shard shard, const Checkpoint* checkpoint) {
  WeightSource source(model.dtype, checkpoint);
  return assemble(model, shard, source).bytes;
}

Weights load_weights(const ModelSpec& model, const Rank& rank, const Checkpoint* checkpoint,
                     const KeepGoing& keep_going) {
  WeightSource source(model.dtype, checkpoint, rank, keep_going);
  Weights weights = assemble(model, rank.shard(), source);
  if (checkpoint != nullptr) check_unchanged(*checkpoint);
  return weights;
}

}  // namespace octavo::model
