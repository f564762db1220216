// A decoder's start: its tables of rotations, its buffers and its scratch.

#include <algorithm>
#include <utility>

#include "core/integer.h"
#include "model/decoder.h"

namespace octavo::model {

Decoder::Decoder(const ModelSpec& model, Weights weights, const Rank& rank,
                 const DecoderLimits& limits, const DecoderRole& role)
    : rank_(rank),
      weights_(std::move(weights)),
      embedding_factor_(model.embedding.factor),
      residual_factor_(model.residual_factor),
      norm_epsilon_(model.norm_epsilon),
      logit_rule_(model.head.logits),
      cached_layers_{role.first_layer, static_cast<int>(cache_needs(model, {}).size())},
      tapped_layers_(role.reader != nullptr ? role.reader->taps : std::vector<int>{}),
      taps_states_(role.reader != nullptr && tapped_layers_.empty()),
      experts_reached_(rank.driver.device(), 1) {
  for (const RopeSpec& rope : model.ropes) {
    const RopeTable& table = ropes_.emplace_back(rope, rank, limits.positions);
    activation_bytes_ += table.rotations.bytes();
    if (table.query_scales) activation_bytes_ += table.query_scales.bytes();
  }
  allocate(model, limits);
  allocate_for_drafts(model, limits, role);
}

void Decoder::allocate(const ModelSpec& model, const DecoderLimits& limits) {
  using Need = ops::ScratchNeed;
  const ops::Ops& ops = rank_.ops;
  const DType dtype = ops.activation_dtype();
  const int tokens = limits.tokens;
  const std::int64_t embeddings_width =
      model.layer_embedding ? model.layer_embedding->width * std::ssize(model.layers) : 0;
  Need mixer = weights_.layer_embedding ? weights_.layer_embedding->need(ops, tokens) : Need{};
  Need feed = weights_.fusion ? weights_.fusion->need(ops, tokens) : Need{};
  std::int64_t mixed_width = 0;
  for (const Layer& layer : weights_.layers) {
    const std::int64_t width = layer.mixer->out().shape().columns;
    // By `finish`, in place of mixing.
    const Need gathered = Need::of_tensor(dtype, tokens, model.hidden_size) +
                          Need::of_tensor(dtype, tokens, width) +
                          Need::of_tensor(dtype, tokens, embeddings_width);
    mixer = mixer | ((layer.mixer->need(ops, tokens) | gathered) +
                     ops.linear_need(layer.mixer->out(), tokens));
    feed = feed | (layer.feed->need(ops, tokens) +
                   (layer.inlet ? layer.inlet->need(ops, tokens) : Need{}));
    mixed_width = std::max(mixed_width, width);
  }
  const Need head = weights_.head ? ops.linear_need(*weights_.head, limits.logit_rows) : Need{};
  mixer.temporary = feed.temporary = (mixer | feed | head).temporary;

  const std::int64_t rows = round_up(tokens, ops::row_multiple);
  residual_ = device::Tensor(rank_.driver, dtype, {rows, model.hidden_size});
  mixed_ = device::Tensor(rank_.driver, dtype, {rows, mixed_width});
  if (model.layer_embedding) {
    layer_embeddings_ = device::Tensor(rank_.driver, dtype, {rows, embeddings_width});
    activation_bytes_ += layer_embeddings_.bytes();
  }
  const std::size_t scratch_bytes = mixer.kept + feed.kept + feed.temporary;
  scratch_memory_ = rank_.driver.allocate(scratch_bytes);
  auto* memory = static_cast<std::byte*>(scratch_memory_.get());
  std::byte* temporary = memory + mixer.kept + feed.kept;
  mixer_scratch_.emplace(residual_.device, dtype, memory, temporary, mixer);
  feed_scratch_.emplace(residual_.device, dtype, memory + mixer.kept, temporary, feed);
  activation_bytes_ += residual_.bytes() + mixed_.bytes() + scratch_bytes;
}

void Decoder::allocate_for_drafts(const ModelSpec& model, const DecoderLimits& limits,
                                  const DecoderRole& role) {
  const auto allocate = [&](DType dtype, std::initializer_list<std::int64_t> shape) {
    device::Tensor tensor(rank_.driver, dtype, shape);
    activation_bytes_ += tensor.bytes();
    return tensor;
  };
  const std::int64_t rows = residual_.shape[0];
  if (role.reader != nullptr) {
    const std::int64_t taps = taps_states_ ? 1 : std::ssize(tapped_layers_);
    taps_ = allocate(residual_.dtype, {taps, rows, model.hidden_size});
  }
  if (model.fusion) carried_ = allocate(residual_.dtype, {rows, model.hidden_size});
  const std::vector<std::int32_t>& tokens = model.head.tokens;
  if (tokens.empty() || !weights_.head) return;
  std::vector<std::int32_t> row_of_token(model.vocab_size, -1);
  for (int row = 0; row < std::ssize(tokens); ++row) row_of_token[tokens[row]] = row;
  head_logits_ = allocate(DType::f32, {limits.logit_rows, std::ssize(tokens)});
  head_rows_ = allocate(DType::i32, {model.vocab_size});
  rank_.driver.copy(head_rows_.data, row_of_token.data(), head_rows_.bytes(), rank_.stream);
}

}  // namespace octavo::model
