#include "model/decoder.h"

#include <iterator>

#include "model/update.h"

namespace octavo::model {

bool Decoder::forward(const Inputs& inputs, Cache& cache, const KeepGoing& keep_going) {
  const std::int64_t tokens = inputs.tokens.shape[0];
  cache.plan(inputs.batch, static_cast<int>(tokens), cached_layers_, rank_.stream);
  Flow flow{.residual = residual_.slice(0, 0, tokens), .presence = inputs.slots.select(0, 0)};
  if (layer_embeddings_) flow.layer_embeddings = layer_embeddings_.slice(0, 0, tokens);
  embed(inputs.tokens, flow);
  Update update;
  for (int index = 0; keep_going(); ++index) {
    const Layer& layer = weights_.layers[index];
    const TensorView mixed = mixed_rows(layer, tokens);
    layer.mixer->mix(begin_layer(index, flow, update, inputs), mixed,
                     {.rank = rank_,
                      .scratch = *mixer_scratch_,
                      .inputs = inputs,
                      .ropes = ropes_,
                      .cache = cache,
                      .first_layer = cached_layers_.begin,
                      .layer = index});
    const bool is_last = &layer == &weights_.layers.back();
    if (is_last && !taps_states_) return true;
    update = finish_layer(index, flow, mixed);
    if (is_last) {
      rank_.ops.norm(norm_of(flow, update, weights_.final_norm),
                     {taps_.select(0, 0).slice(0, 0, tokens)});
      return true;
    }
  }
  return false;
}

ops::Operand Decoder::begin_layer(int index, const Flow& flow, const Update& update,
                                  const Inputs& inputs) {
  const Layer& layer = weights_.layers[index];
  const std::int64_t tokens = flow.residual.shape[0];
  const std::int64_t width = flow.residual.shape[1];
  mixer_scratch_->clear();
  if (weights_.fusion) {
    feed_scratch_->clear();
    const TensorView hidden =
        inputs.taps
            ? weights_.fusion->read_taps(rank_.ops, inputs.taps.slice(1, 0, tokens), *feed_scratch_)
            : carried_.slice(0, 0, tokens);
    const TensorView joined =
        weights_.fusion->run(rank_.ops, hidden, flow.residual, *feed_scratch_);
    if (joined) return rank_.ops.round(joined, layer.mixer->input(), *mixer_scratch_);
  }
  const ops::Operand x = mixer_scratch_->operand(layer.mixer->input(), tokens, width);
  rank_.ops.norm(norm_of(flow, update, layer.before_mixer), x);
  for (int tap = 0; tap < std::ssize(tapped_layers_); ++tap) {
    if (tapped_layers_[tap] != index) continue;
    rank_.ops.copy_rows(flow.residual, taps_.select(0, tap).slice(0, 0, tokens));
  }
  return x;
}

void Decoder::finish(const TensorView& rows) {
  const std::int64_t count = rows.shape[0];
  if (count == 0) return;
  const TensorView states = residual_.slice(0, 0, count);
  if (taps_states_) return rank_.ops.gather_rows(taps_.select(0, 0), rows, states);
  const int last = static_cast<int>(weights_.layers.size()) - 1;
  const auto gather = [&](const TensorView& all) {
    const TensorView some = mixer_scratch_->plain(count, all.shape[1]);
    rank_.ops.gather_rows(all, rows, some);
    return some;
  };
  mixer_scratch_->clear();
  Flow flow{.residual = gather(residual_), .presence = rows};
  if (layer_embeddings_) flow.layer_embeddings = gather(layer_embeddings_);
  const Update update =
      finish_layer(last, flow, gather(mixed_rows(weights_.layers[last], mixed_.shape[0])));
  rank_.ops.norm(norm_of(flow, update, weights_.final_norm), {states});
  if (weights_.fusion) {
    rank_.ops.copy_rows(weights_.fusion->norms_output() ? states : flow.residual,
                        carried_.slice(0, 0, count));
  }
}

void Decoder::project(const TensorView& states, const TensorView& out) {
  const TensorView logits = head_logits_ ? head_logits_.slice(0, 0, out.shape[0]) : out;
  rank_.ops.project(states, *weights_.head, logit_rule_, logits, *feed_scratch_);
  if (head_logits_) rank_.ops.gather_columns(logits, head_rows_, out);
}

void Decoder::embed(const TensorView& tokens, const Flow& flow) {
  if (weights_.embedding)
    rank_.ops.embed(*weights_.embedding, tokens, embedding_factor_, flow.residual);
  if (weights_.layer_embedding) {
    mixer_scratch_->clear();
    weights_.layer_embedding->embed(rank_.ops, tokens, flow.residual, flow.layer_embeddings,
                                    *mixer_scratch_);
  }
  for (const TensorView& out : {flow.residual, flow.layer_embeddings}) {
    if (!out || rank_.communicator.size() == 1) continue;
    if (!weights_.embedding) {
      rank_.driver.fill(out.data, 0, out.elements() * size_of(out.dtype), rank_.stream);
    }
    rank_.communicator.all_reduce(out, rank_.stream);
  }
}

TensorView Decoder::mixed_rows(const Layer& layer, std::int64_t rows) const {
  return TensorView::dense(mixed_.data, mixed_.dtype, mixed_.device,
                           {rows, layer.mixer->out().shape().columns});
}

Decoder::Update Decoder::finish_layer(int index, const Flow& flow, const TensorView& mixed) {
  const Layer& layer = weights_.layers[index];
  const ops::Result from_mixer =
      rank_.ops.round_and_linear(mixed, layer.mixer->out(),
                                 {.bias = layer.mixer->out_bias(),
                                  .residual = direct_residual(flow, layer.after_mixer, 1),
                                  .next = matrix_after_mixer(layer)},
                                 *mixer_scratch_);
  const ops::Norm input =
      norm_of(flow, {sum_over_ranks(rank_, from_mixer), layer.after_mixer}, layer.before_feed);
  feed_scratch_->clear();
  const ops::Result from_feed =
      layer.feed->run(input, {.rank = rank_,
                              .scratch = *feed_scratch_,
                              .residual = direct_residual(flow, layer.after_feed, layer.scale),
                              .presence = flow.presence,
                              .reached = experts_reached_.pair(0)});
  Update update{layer.feed->sums_over_ranks() ? from_feed : sum_over_ranks(rank_, from_feed),
                layer.after_feed};
  if (layer.inlet) {
    const std::int64_t width = flow.layer_embeddings.shape[1] / std::ssize(weights_.layers);
    const TensorView own = flow.layer_embeddings.slice(1, index * width, width);
    update = {layer.inlet->run(rank_.ops, norm_of(flow, update, {}), own, *feed_scratch_),
              layer.inlet->after()};
  }
  update.scale = layer.scale;
  return update;
}

const ops::Matrix* Decoder::matrix_after_mixer(const Layer& layer) const {
  if (const ops::Matrix* own = layer.feed->first_matrix()) return own;
  return &layer == &weights_.layers.back() ? nullptr : &std::next(&layer)->mixer->first_matrix();
}

TensorView Decoder::direct_residual(const Flow& flow, const TensorView& after, float scale) const {
  const bool is_added_as_it_is =
      rank_.communicator.size() == 1 && !after && residual_factor_ == 1 && scale == 1;
  return is_added_as_it_is ? flow.residual : TensorView{};
}

ops::Norm Decoder::norm_of(const Flow& flow, const Update& update, const TensorView& gains) const {
  return {.residual = flow.residual,
          .update = update.values,
          .factor = residual_factor_ * update.scale,
          .gains = gains,
          .epsilon = norm_epsilon_,
          .update_gains = update.gains,
          .residual_factor = update.scale};
}

}  // namespace octavo::model
