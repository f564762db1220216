#include "model/decoder.h"

#include <algorithm>
#include <utility>

#include "core/integer.h"

namespace octavo::model {

Decoder::Decoder(const ModelSpec& model, Weights weights, const Rank& rank,
                 const DecoderLimits& limits)
    : rank_(rank),
      weights_(std::move(weights)),
      embedding_factor_(model.embedding.factor),
      residual_factor_(model.residual_factor),
      norm_epsilon_(model.norm_epsilon),
      logit_rule_(model.head.logits),
      experts_reached_(rank.driver.device(), 1) {
  for (const RopeSpec& rope : model.ropes) {
    const RopeTable& table = ropes_.emplace_back(rope, rank, limits.positions);
    activation_bytes_ += table.rotations.bytes();
    if (table.query_scales) activation_bytes_ += table.query_scales.bytes();
  }
  allocate(model, limits);
}

void Decoder::allocate(const ModelSpec& model, const DecoderLimits& limits) {
  using Need = ops::ScratchNeed;
  const ops::Ops& ops = rank_.ops;
  const DType dtype = ops.activation_dtype();
  const int tokens = limits.tokens;
  Need mixer;
  Need feed;
  std::int64_t mixed_width = 0;
  for (const Layer& layer : weights_.layers) {
    const std::int64_t width = layer.mixer->out().shape().columns;
    const Need gathered = Need::of_tensor(dtype, tokens, model.hidden_size) +
                          Need::of_tensor(dtype, tokens, width);  // by `finish`, in place of mixing
    mixer = mixer | ((layer.mixer->need(ops, tokens) | gathered) +
                     ops.linear_need(layer.mixer->out(), tokens));
    feed = feed | layer.feed->need(ops, tokens);
    mixed_width = std::max(mixed_width, width);
  }
  const Need head = weights_.head ? ops.linear_need(*weights_.head, limits.logit_rows) : Need{};
  mixer.temporary = feed.temporary = (mixer | feed | head).temporary;

  const std::int64_t rows = round_up(tokens, ops::row_multiple);
  residual_ = device::Tensor(rank_.driver, dtype, {rows, model.hidden_size});
  mixed_ = device::Tensor(rank_.driver, dtype, {rows, mixed_width});
  const std::size_t scratch_bytes = mixer.kept + feed.kept + feed.temporary;
  scratch_memory_ = rank_.driver.allocate(scratch_bytes);
  auto* memory = static_cast<std::byte*>(scratch_memory_.get());
  std::byte* temporary = memory + mixer.kept + feed.kept;
  mixer_scratch_.emplace(residual_.device, dtype, memory, temporary, mixer);
  feed_scratch_.emplace(residual_.device, dtype, memory + mixer.kept, temporary, feed);
  activation_bytes_ += residual_.bytes() + mixed_.bytes() + scratch_bytes;
}

bool Decoder::forward(const Inputs& inputs, Cache& cache, const KeepGoing& keep_going) {
  const std::int64_t tokens = inputs.tokens.shape[0];
  const Flow flow{.residual = residual_.slice(0, 0, tokens), .presence = inputs.slots.select(0, 0)};
  embed(inputs.tokens, flow.residual);
  ops::Result update;
  for (int index = 0; keep_going(); ++index) {
    const Layer& layer = weights_.layers[index];
    const TensorView mixed = mixed_rows(layer, tokens);
    mixer_scratch_->clear();
    const ops::Operand x =
        mixer_scratch_->operand(layer.mixer->first_matrix().input(), tokens, residual_.shape[1]);
    rank_.ops.norm(norm_of(flow, update, layer.before_mixer), x);
    layer.mixer->mix(x, mixed,
                     {.rank = rank_,
                      .scratch = *mixer_scratch_,
                      .inputs = inputs,
                      .ropes = ropes_,
                      .cache = cache,
                      .layer = index});
    if (&layer == &weights_.layers.back()) return true;
    update = finish_layer(layer, flow, mixed);
  }
  return false;
}

void Decoder::finish(const TensorView& rows) {
  const std::int64_t count = rows.shape[0];
  if (count == 0) return;
  const Layer& layer = weights_.layers.back();
  const auto gather = [&](const TensorView& all) {
    const TensorView some = mixer_scratch_->plain(count, all.shape[1]);
    rank_.ops.gather_rows(all, rows, some);
    return some;
  };
  mixer_scratch_->clear();
  const Flow flow{.residual = gather(residual_), .presence = rows};
  const ops::Result update = finish_layer(layer, flow, gather(mixed_rows(layer, mixed_.shape[0])));
  rank_.ops.norm(norm_of(flow, update, weights_.final_norm), {residual_.slice(0, 0, count)});
}

void Decoder::project(const TensorView& states, const TensorView& out) {
  rank_.ops.project(states, *weights_.head, logit_rule_, out, *feed_scratch_);
}

void Decoder::embed(const TensorView& tokens, const TensorView& out) {
  if (weights_.embedding) {
    rank_.ops.embed(*weights_.embedding, tokens, embedding_factor_, out);
  } else {
    rank_.driver.fill(out.data, 0, out.elements() * size_of(out.dtype), rank_.stream);
  }
  if (rank_.communicator.size() > 1) rank_.communicator.all_reduce(out, rank_.stream);
}

TensorView Decoder::mixed_rows(const Layer& layer, std::int64_t rows) const {
  return TensorView::dense(mixed_.data, mixed_.dtype, mixed_.device,
                           {rows, layer.mixer->out().shape().columns});
}

ops::Result Decoder::finish_layer(const Layer& layer, const Flow& flow, const TensorView& mixed) {
  const ops::Result from_mixer =
      rank_.ops.round_and_linear(mixed, layer.mixer->out(),
                                 {.bias = layer.mixer->out_bias(),
                                  .residual = direct_residual(flow, layer.after_mixer),
                                  .next = matrix_after_mixer(layer)},
                                 *mixer_scratch_);
  const ops::Norm input =
      norm_of(flow, end_block(from_mixer, layer.after_mixer), layer.before_feed);
  feed_scratch_->clear();
  const ops::Result from_feed =
      layer.feed->run(input, {.ops = rank_.ops,
                              .scratch = *feed_scratch_,
                              .residual = direct_residual(flow, layer.after_feed),
                              .presence = flow.presence,
                              .reached = experts_reached_.pair(0)});
  return end_block(from_feed, layer.after_feed);
}

const ops::Matrix* Decoder::matrix_after_mixer(const Layer& layer) const {
  if (const ops::Matrix* own = layer.feed->first_matrix()) return own;
  return &layer == &weights_.layers.back() ? nullptr : &std::next(&layer)->mixer->first_matrix();
}

TensorView Decoder::direct_residual(const Flow& flow, const TensorView& after) const {
  const bool is_added_as_it_is = rank_.communicator.size() == 1 && !after && residual_factor_ == 1;
  return is_added_as_it_is ? flow.residual : TensorView{};
}

ops::Result Decoder::end_block(ops::Result term, const TensorView& after) {
  if (rank_.communicator.size() > 1) {
    term = {rank_.ops.settle(term)};  // each rank has scales of its own
    rank_.communicator.all_reduce(term.elements, rank_.stream);
  }
  if (!after) return term;
  rank_.ops.norm({.update = term, .gains = after, .epsilon = norm_epsilon_}, {term.elements});
  return {term.elements};
}

ops::Norm Decoder::norm_of(const Flow& flow, const ops::Result& update,
                           const TensorView& gains) const {
  return {.residual = flow.residual,
          .update = update,
          .factor = residual_factor_,
          .gains = gains,
          .epsilon = norm_epsilon_};
}

}  // namespace octavo::model
