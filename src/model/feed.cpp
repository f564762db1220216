#include "model/feed.h"

#include <optional>

#include "model/update.h"

namespace octavo::model {
namespace {

/// Ranks share the channels between the two GEMMs of an MLP, or of every expert.
struct GatedLayouts {
  GatedLayouts(int hidden, int channels, Shard shard, int experts = 1) {
    const Section half{.rows = channels, .share = shard.share_of(channels)};
    gate_up = {.sections = {half, half}, .columns = hidden, .experts = experts};
    down = {.sections = {{hidden}},
            .columns = channels,
            .column_share = half.share,
            .experts = experts};
  }

  Layout gate_up;
  Layout down;
};

class Mlp final : public Feed {
 public:
  Mlp(const MlpSpec& spec, int hidden, Shard shard, WeightSource& source)
      : activation_(spec.activation) {
    const GatedLayouts layouts(hidden, spec.channels, shard);
    gate_up_ = source.matrix(spec.gate_up, layouts.gate_up);
    gate_up_bias_ = source.bias(spec.gate_up_bias, layouts.gate_up.sections);
    down_ = source.matrix(spec.down, layouts.down);
    if (shard.is_first()) down_bias_ = source.bias(spec.down_bias, layouts.down.sections);
  }

  /// Names its weights as those of the shared expert, if it is just like the others.
  void offer_to(ops::Experts& experts, ops::Activation activation) const {
    if (activation != activation_ || gate_up_bias_ || down_bias_) return;
    experts.shared_gate_up = gate_up_.get();
    experts.shared_down = down_.get();
  }

  ops::InputFormat input() const { return gate_up_->input(); }
  const ops::Matrix* first_matrix() const override { return gate_up_.get(); }

  ops::ScratchNeed need(const ops::Ops& ops, std::int64_t tokens) const override {
    return ops.linear_need(*gate_up_, tokens) + ops.linear_need(*down_, tokens);
  }

  ops::Result run(const ops::Norm& input, const FeedPass& pass) const override {
    const ops::Operand x =
        pass.scratch.operand(gate_up_->input(), input.residual.shape[0], input.residual.shape[1]);
    pass.rank.ops.norm(input, x);
    return apply(x, pass);
  }

  ops::Result apply(const ops::Operand& x, const FeedPass& pass) const {
    const ops::Operand gated = pass.rank.ops.gated_linear(
        x, *gate_up_, {.bias = gate_up_bias_, .activation = activation_, .next = down_.get()},
        down_->input(), pass.scratch);
    return pass.rank.ops.linear(gated, *down_, {.bias = down_bias_, .residual = pass.residual},
                                pass.scratch);
  }

 private:
  ops::Activation activation_;
  std::unique_ptr<ops::Matrix> gate_up_;
  device::Tensor gate_up_bias_;
  std::unique_ptr<ops::Matrix> down_;
  device::Tensor down_bias_;
};

/// Every rank holds the router and sees the same input, so all choose the same experts.
class MixtureOfExperts final : public Feed {
 public:
  MixtureOfExperts(const ExpertsSpec& spec, int hidden, Shard shard, WeightSource& source)
      : rule_(spec.rule), activation_(spec.activation), clamp_(spec.clamp) {
    router_ = source.matrix(spec.router, {.sections = {{spec.experts}},
                                          .columns = hidden,
                                          .holder = Holder::every_rank,
                                          .is_read_by_row = true});
    choice_bias_ = source.bias(spec.choice_bias, {{spec.experts}});
    const GatedLayouts layouts(hidden, spec.channels, shard, spec.experts);
    gate_up_ = source.matrix(spec.gate_up, layouts.gate_up);
    down_ = source.matrix(spec.down, layouts.down);
    router_bias_ = source.bias(spec.router_bias, {{spec.experts}});
    gate_up_bias_ = source.bias(spec.gate_up_bias, layouts.gate_up.sections, spec.experts);
    if (shard.is_first()) down_bias_ = source.bias(spec.down_bias, {{hidden}}, spec.experts);
    if (spec.shared) shared_.emplace(*spec.shared, hidden, shard, source);
    expert_factors_ = source.gains(spec.expert_factors, {{spec.experts}});
    router_norm_ = source.gains(spec.router_norm, {{hidden}});
    shared_gate_ = source.bias(spec.shared_gate, {{hidden}}, 1);
  }

  const ops::Matrix* first_matrix() const override { return nullptr; }

  ops::ScratchNeed need(const ops::Ops& ops, std::int64_t tokens) const override {
    const auto input =
        ops::ScratchNeed::of_tensor(ops.activation_dtype(), tokens, router_->shape().columns);
    return input + ops.experts_need(experts(), tokens) +
           (shared_ ? shared_->need(ops, tokens) : ops::ScratchNeed{});
  }

  ops::Result run(const ops::Norm& input, const FeedPass& pass) const override {
    ops::Ops& ops = pass.rank.ops;
    const TensorView x = pass.scratch.plain(input.residual.shape[0], input.residual.shape[1]);
    const ops::RoutedTokens tokens{
        .x = x, .presence = pass.presence, .reached = pass.reached, .norm = input};
    const ops::Routing routing = ops.route(experts(), tokens, pass.scratch);
    ops::Result shared;
    if (shared_ && !routing.handover.has_shared) {
      shared = shared_->apply(ops.round(x, shared_->input(), pass.scratch),
                              {.rank = pass.rank, .scratch = pass.scratch});
    }
    return ops.run_experts(experts(), routing, activation_, shared, pass.scratch);
  }

 private:
  ops::Experts experts() const {
    ops::Experts all{.rule = rule_,
                     .router = *router_,
                     .choice_bias = choice_bias_,
                     .gate_up = *gate_up_,
                     .down = *down_,
                     .router_bias = router_bias_,
                     .gate_up_bias = gate_up_bias_,
                     .down_bias = down_bias_,
                     .clamp = clamp_,
                     .expert_factors = expert_factors_,
                     .shared_gate = shared_gate_,
                     .router_gains = router_norm_};
    if (shared_) shared_->offer_to(all, activation_);
    return all;
  }

  ops::RoutingRule rule_;
  ops::Activation activation_;
  std::optional<ops::ClampedSwiglu> clamp_;
  std::unique_ptr<ops::Matrix> router_;
  device::Tensor choice_bias_;
  std::unique_ptr<ops::Matrix> gate_up_;
  std::unique_ptr<ops::Matrix> down_;
  device::Tensor router_bias_;
  device::Tensor gate_up_bias_;
  device::Tensor down_bias_;
  std::optional<Mlp> shared_;
  device::Tensor expert_factors_;
  device::Tensor router_norm_;
  device::Tensor shared_gate_;
};

/// Each branch ends in a norm, so ranks must sum the two apart.
class Parallel final : public Feed {
 public:
  Parallel(const ParallelSpec& spec, int hidden, Shard shard, WeightSource& source)
      : mlp_(spec.mlp, hidden, shard, source),
        experts_(spec.experts, hidden, shard, source),
        after_mlp_(source.gains(spec.after_mlp, {{hidden}})),
        before_experts_(source.gains(spec.before_experts, {{hidden}})),
        after_experts_(source.gains(spec.after_experts, {{hidden}})) {}

  const ops::Matrix* first_matrix() const override { return mlp_.first_matrix(); }
  bool sums_over_ranks() const override { return true; }

  ops::ScratchNeed need(const ops::Ops& ops, std::int64_t tokens) const override {
    return mlp_.need(ops, tokens) + experts_.need(ops, tokens);
  }

  ops::Result run(const ops::Norm& input, const FeedPass& pass) const override {
    const Rank& rank = pass.rank;
    FeedPass branch = pass;
    branch.residual = {};
    const auto run_branch = [&](const Feed& feed, const ops::Norm& before) {
      return sum_over_ranks(rank, feed.run(before, branch));
    };
    const ops::Result dense = run_branch(mlp_, input);
    rank.ops.norm({.update = dense, .gains = after_mlp_, .epsilon = input.epsilon},
                  {dense.elements});
    const ops::Result sparse = run_branch(
        experts_, {.residual = input.residual, .gains = before_experts_, .epsilon = input.epsilon});
    rank.ops.norm({.residual = dense.elements,
                   .update = sparse,
                   .epsilon = input.epsilon,
                   .update_gains = after_experts_},
                  {sparse.elements});
    return {sparse.elements};
  }

 private:
  Mlp mlp_;
  MixtureOfExperts experts_;
  device::Tensor after_mlp_;
  device::Tensor before_experts_;
  device::Tensor after_experts_;
};

}  // namespace

std::unique_ptr<Feed> make_feed(const FeedSpec& spec, int hidden_size, Shard shard,
                                WeightSource& source) {
  if (const auto* experts = std::get_if<ExpertsSpec>(&spec)) {
    return std::make_unique<MixtureOfExperts>(*experts, hidden_size, shard, source);
  }
  if (const auto* both = std::get_if<ParallelSpec>(&spec)) {
    return std::make_unique<Parallel>(*both, hidden_size, shard, source);
  }
  return std::make_unique<Mlp>(std::get<MlpSpec>(spec), hidden_size, shard, source);
}

}  // namespace octavo::model
