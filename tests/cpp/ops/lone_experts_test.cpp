// `run_experts` for a lone token, which Hopper does in one kernel that acts on a forecast.

#include "ops/cuda/lone_experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/experts_checks.h"

namespace octavo::ops::testing {
namespace {

TEST(Teams, TakeEachTileOnce) {
  for (const cuda::Teams teams :
       {cuda::Teams{8, 16, 16, 6}, {10, 13, 16, 4}, {2, 6, 3, 3}, {1, 2, 1, 1}, {16, 8, 16, 1}}) {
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
    if (driver().name().find("H100") != std::string::npos) {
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

  Layer layer_of(MixtureShape shape, int top_k) {
    return make_layer(shape, {.top_k = top_k, .renormalizes = true}, block_fp8);
  }
};

// Odd numbers of steps, members without a gate tile, with several tiles of `down` and with none.
TEST_P(LoneToken, NoForecastChangesABit) {
  const auto tests =
      gpu_cases<std::pair<MixtureShape, int>>({{{20, 384, 128}, 2}}, {{{20, 2048, 768}, 8},
                                                                      {{130, 896, 384}, 16},
                                                                      {{17, 2048, 512}, 10},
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

// For compute-sanitizer too.
TEST_P(LoneToken, SanitizePaddingAndNan) {
  const Layer layer = layer_of({20, 1920, 256}, 3);
  Batch batch = random_batch(layer, 1);
  check_forecasts(layer, batch);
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
