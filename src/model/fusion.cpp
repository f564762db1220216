#include "model/fusion.h"

#include "core/check.h"

namespace octavo::model {

Fusion::Fusion(const FusionSpec& spec, const ModelSpec& model, WeightSource& source)
    : width_(model.hidden_size),
      norm_epsilon_(model.norm_epsilon),
      norms_residual_(spec.norms_residual),
      norms_output_(spec.norms_output) {
  const auto joining = [&](std::size_t parts) {
    return Layout{.sections = {{width_}},
                  .columns = static_cast<int>(parts) * width_,
                  .holder = Holder::every_rank};
  };
  require(spec.tap_norms.empty() || spec.tap_norms.size() == spec.taps.size(),
          "model: the drafter has ", spec.taps.size(), " taps, but norms for ",
          spec.tap_norms.size());
  if (!spec.taps.empty()) {
    for (const VectorSpec& norm : spec.tap_norms)
      tap_norms_.push_back(source.gains(norm, {{width_}}));
    taps_norm_ = source.gains(spec.taps_norm, {{static_cast<int>(spec.taps.size()) * width_}});
    taps_projection_ = source.matrix(spec.taps_projection, joining(spec.taps.size()));
  }
  embedding_norm_ = source.gains(spec.embedding_norm, {{width_}});
  hidden_norm_ = source.gains(spec.hidden_norm, {{width_}});
  if (spec.projection) projection_ = source.matrix(*spec.projection, joining(2));
}

ops::ScratchNeed Fusion::need(const ops::Ops& ops, std::int64_t tokens) const {
  const auto plain = [&](int width) {
    return ops::ScratchNeed::of_tensor(ops.activation_dtype(), tokens, width);
  };
  ops::ScratchNeed need = plain(width_) + plain(2 * width_);
  if (taps_projection_) {
    const int joined = taps_projection_->shape().columns;
    need = need + plain(joined) + ops.linear_need(*taps_projection_, tokens);
    if (!tap_norms_.empty()) need = need + plain(width_);
    if (taps_norm_) need = need + plain(joined);
  }
  if (projection_) need = need + ops.linear_need(*projection_, tokens);
  return need;
}

TensorView Fusion::read_taps(ops::Ops& ops, const TensorView& taps, ops::Scratch& scratch) const {
  if (!taps_projection_) return taps.select(0, 0);
  const std::int64_t tokens = taps.shape[1];
  const auto norm = [&](const TensorView& x, const TensorView& gains, const TensorView& out) {
    ops.norm({.residual = x, .gains = gains, .epsilon = norm_epsilon_}, {out});
    return out;
  };
  TensorView joined = scratch.plain(tokens, taps.shape[0] * width_);
  const TensorView normed = tap_norms_.empty() ? TensorView{} : scratch.plain(tokens, width_);
  for (std::int64_t tap = 0; tap < taps.shape[0]; ++tap) {
    const TensorView own = taps.select(0, tap);
    ops.copy_rows(normed ? norm(own, tap_norms_[tap], normed) : own,
                  joined.slice(1, tap * width_, width_));
  }
  if (taps_norm_) joined = norm(joined, taps_norm_, scratch.plain(tokens, joined.shape[1]));
  return ops.settle(ops.round_and_linear(joined, *taps_projection_, {}, scratch));
}

TensorView Fusion::run(ops::Ops& ops, const TensorView& hidden, const TensorView& residual,
                       ops::Scratch& scratch) const {
  const TensorView normed = scratch.plain(hidden.shape[0], width_);
  const TensorView joined = scratch.plain(hidden.shape[0], 2 * width_);
  ops.norm({.residual = residual, .gains = embedding_norm_, .epsilon = norm_epsilon_}, {normed});
  ops.copy_rows(normed, joined.slice(1, 0, width_));
  ops.norm({.residual = hidden, .gains = hidden_norm_, .epsilon = norm_epsilon_}, {normed});
  ops.copy_rows(normed, joined.slice(1, width_, width_));
  if (!projection_) {
    ops.copy_rows(norms_residual_ ? normed : hidden, residual);
    return joined;
  }
  ops.copy_rows(ops.settle(ops.round_and_linear(joined, *projection_, {}, scratch)), residual);
  return {};
}

}  // namespace octavo::model
