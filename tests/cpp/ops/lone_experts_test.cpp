// `run_experts` for a lone token, which Hopper does in one kernel that acts on a forecast.

#include "ops/cuda/lone_experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/experts_checks.h"

namespace octavo::ops::testing {
namespace {

TEST(Teams, TakeEachTileOnce) {
  for (const cuda::Teams teams : {cuda::Teams{8, 16, 16, 6},
                                  {10, 13, 16, 4},
                                  {2, 6, 3, 3},
                                  {1, 2, 1, 1},
                                  {16, 8, 16, 1},
                                  {9, 14, 16, 4}}) {
    std::vector<int> gate_tiles(teams.count * teams.gate_tiles());
    std::vector<int> down_tiles(teams.count * teams.hidden_steps);
    for (int block = 0; block < teams.blocks(); ++block) {
      const auto [team, gate_tile, first_tile] = teams[block];
      if (gate_tile < teams.gate_tiles()) {
        ++gate_tiles.at(team * teams.gate_tiles() + gate_tile);
        EXPECT_EQ(block / teams.gate_tiles(), team) << "a team's gate tiles start together";
      }
      for (int tile = first_tile; tile < teams.hidden_steps; tile += teams.size) {
        ++down_tiles.at(team * teams.hidden_steps + tile);
      }
    }
    EXPECT_EQ(gate_tiles, std::vector(gate_tiles.size(), 1));
    EXPECT_EQ(down_tiles, std::vector(down_tiles.size(), 1));
  }
}

class LoneToken : public ExpertsTest {
 protected:
  using Forecast = std::function<std::vector<std::int32_t>(std::vector<std::int32_t> groups)>;

  /// `check_mixture` vouches for the two grouped GEMMs, and `run_experts` must give their bits.
  void check(const Layer& layer, const Batch& batch, const Forecast& forecast) {
    const Case scope(*this, describe(layer, batch));
    const Experts experts = experts_of(layer);
    const ScratchNeed need = ops->experts_need(experts, 1);
    Scratch& scratch = scratch_for(need);
    Routing routing;
    Choices choices;
    ASSERT_NO_FATAL_FAILURE(route(layer, batch, scratch, routing, choices));
    if (layer.gate_up_matrix->input().rounding == Rounding::per_group) {  // only on Hopper
      ASSERT_NE(routing.handover.forecast, nullptr) << "or this test misses the kernel";
    }
    if (routing.handover.forecast != nullptr) {
      std::vector<std::int32_t> groups(routing.top_k);
      std::ranges::transform(choices.groups, groups.begin(), &RowGroup::expert);
      driver().copy(routing.handover.forecast, upload(forecast(groups)), 4 * groups.size(),
                    stream());
    }
    const auto found =
        read(ops->settle(ops->run_experts(experts, routing, batch.activation, {}, scratch)));
    Scratch& other = scratch_for(need);
    const Operand gated = ops->grouped_gated_linear(experts, routing, batch.activation, other);
    const auto expected =
        read(ops->settle(ops->grouped_linear(gated, experts, routing, {}, other)));
    EXPECT_TRUE(std::ranges::equal(found, expected, [](float a, float b) {
      return a == b || (std::isnan(a) && std::isnan(b));
    }));
  }

  void check_forecasts(const Layer& layer, const Batch& batch) {
    check(layer, batch, [](auto groups) { return groups; });
    check(layer, batch, [&](auto groups) {
      for (std::size_t i = 0; i < groups.size(); i += 2)
        groups[i] = (groups[i] + 1) % layer.shape.experts;
      return groups;
    });
    check(layer, batch, [](auto groups) {
      std::iota(groups.begin(), groups.end(), 1 << 30);
      groups[0] = -7;
      return groups;
    });
  }

  /// Layers as a decoder runs them, so that each kernel starts beside the ones before it. A GEMM
  /// stands for the mixer, and is large enough to make many forecasts wrong.
  void check_chain(MixtureShape shape, int top_k, int layers) {
    const auto [count, hidden, channels] = shape;
    const auto router = maker->random({count, hidden}, {weight_dtype()}, 0.02F, 1);
    const auto mixer = random_blocks({hidden, hidden});
    const auto gate_up = random_blocks({2 * channels, hidden, count});
    const auto down = random_blocks({hidden, channels, count});
    const Experts experts = {{.top_k = top_k, .renormalizes = true}, *router, {}, *gate_up, *down};
    const TensorView gains = floats(std::vector<float>(hidden, 1));
    const auto values = random_values(hidden, weight_dtype(), 2);
    const TensorView start = activations(values, 1, hidden);
    const TensorView residual = activations(values, 1, hidden);
    const TensorView x = activations(values, 1, hidden);
    const ScratchNeed linear_need = ops->linear_need(*mixer, 1);
    Scratch& mixer_scratch = scratch_for(linear_need);
    const ScratchNeed need = ops->experts_need(experts, 1) + linear_need;
    const auto run = [&](bool in_one, Scratch& scratch) {
      driver().copy(residual.data, start.data, shape.hidden * size_of(start.dtype), stream());
      Norm norm = {.residual = residual, .factor = 0.5F, .gains = gains};
      for (int layer = 0; layer < layers; ++layer) {
        ops->norm(norm, {x});
        mixer_scratch.clear();
        norm.update = ops->round_and_linear(x, *mixer, {}, mixer_scratch);
        scratch.clear();
        const Routing routing = ops->route(experts, {.x = x, .norm = norm}, scratch);
        const Result shared =
            layer % 3 == 2 ? ops->round_and_linear(x, *mixer, {}, scratch) : Result{};
        norm.update =
            in_one ? ops->run_experts(experts, routing, Activation::silu, shared, scratch)
                   : ops->Ops::run_experts(experts, routing, Activation::silu, shared, scratch);
      }
      ops->norm(norm, {x});
    };
    run(false, scratch_for(need));
    const std::vector<float> expected = read(residual);
    Scratch& scratch = scratch_for(need);
    const auto graph = driver().capture(stream(), [&] { run(true, scratch); });
    for (int replay = 0; replay < layers; ++replay) {
      graph(stream());
      ASSERT_TRUE(read(residual) == expected) << "replay " << replay;
    }
  }

  /// The shared expert is the first of another layer's, whose router knows no other. So that
  /// layer gives the bits that it must have.
  void check_shared(MixtureShape shape, int top_k) {
    Layer layer = layer_of(shape, top_k);
    layer.shared_gate = random_values(shape.hidden, DType::f32, 16, 0.03F);
    Layer other = describe_layer(shape, {.top_k = 1, .renormalizes = true}, block_fp8);
    other.gate_up_matrix = random_blocks({2 * shape.channels, shape.hidden, shape.experts});
    other.down_matrix = random_blocks({shape.hidden, shape.channels, shape.experts});
    other.choice_bias.assign(shape.experts, 0);
    other.choice_bias[0] = 10;
    const Batch batch = random_batch(layer, 1);
    const Case scope(*this, describe(layer, batch));
    const auto run = [&](const Experts& experts, const Result& shared) {
      Scratch& scratch = scratch_for(ops->experts_need(experts, 1));
      const RoutedTokens token = {.x = activations(batch.x, 1, shape.hidden),
                                  .norm = norm_that_gives(batch.x, 1, shape.hidden)};
      const Routing routing = ops->route(experts, token, scratch);
      EXPECT_EQ(routing.handover.has_shared, experts.shared_down != nullptr);
      return ops->run_experts(experts, routing, Activation::silu, shared, scratch);
    };
    const auto added = [&](const Experts& experts, const Result& shared) {
      Norm norm = {.residual = activations(std::vector<float>(shape.hidden), 1, shape.hidden),
                   .gains = floats(std::vector<float>(shape.hidden, 1))};
      const Operand out = blank_operand({}, 1, shape.hidden);
      norm.update = run(experts, shared);
      ops->norm(norm, out);
      return read(norm.residual);
    };
    Experts experts = experts_of(layer);
    const auto expected = added(experts, {ops->settle(run(experts_of(other), {}))});
    experts.shared_gate_up = other.gate_up_matrix.get();
    experts.shared_down = other.down_matrix.get();
    EXPECT_EQ(added(experts, {}), expected);
    EXPECT_EQ(read(ops->settle(run(experts, {}))), expected);
  }

  Layer layer_of(MixtureShape shape, int top_k) {
    return make_layer(shape, {.top_k = top_k, .renormalizes = true}, block_fp8);
  }
};

TEST_P(LoneToken, ASharedExpertGetsATeamToo) {
  if (layer_of({17, 128, 128}, 1).gate_up_matrix->input().rounding != Rounding::per_group)
    GTEST_SKIP() << "only Hopper has the kernel";
  check_shared({20, 2048, 512}, 8);
  check_shared({17, 2048, 512}, 10);
  check_shared({130, 384, 128}, max_top_k);
}

// Odd numbers of steps, members without a gate tile, with several tiles of `down` and with none.
TEST_P(LoneToken, NoForecastChangesABit) {
  const auto tests =
      gpu_cases<std::pair<MixtureShape, int>>({{{20, 384, 128}, 2}}, {{{20, 2048, 768}, 8},
                                                                      {{130, 896, 384}, 16},
                                                                      {{17, 2048, 512}, 10},
                                                                      {{256, 256, 128}, 8},
                                                                      {{512, 256, 128}, 7},
                                                                      {{17, 128, 1408}, 1}});
  for (const auto& [shape, top_k] : tests) {
    const Layer layer = layer_of(shape, top_k);
    Batch batch = random_batch(layer, 1);
    check_mixture(layer, batch);
    for (const Activation activation : all_activations) {
      batch.activation = activation;
      check_forecasts(layer, batch);
    }
  }
}

TEST_P(LoneToken, AChainOfLayersGivesTheBitsOfTheGroupedGemms) {
  if (on_cpu()) return;
  check_chain({128, 2048, 768}, 8, 48);
  check_chain({512, 2048, 2048}, 4, 12);  // half of these experts lie past 2 GiB
}

// For compute-sanitizer too.
TEST_P(LoneToken, SanitizePaddingAndNan) {
  const Layer layer = layer_of({20, 1920, 256}, 3);
  Batch batch = random_batch(layer, 1);
  check_forecasts(layer, batch);
  if (!on_cpu()) check_chain(layer.shape, 3, 1);
  batch.presence = {-1};
  check_forecasts(layer, batch);
  batch.presence = {0};
  batch.x[5] = NAN;
  batch.nan_token = 0;
  check_forecasts(layer, batch);
}

OCTAVO_TEST_ON(LoneToken, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
