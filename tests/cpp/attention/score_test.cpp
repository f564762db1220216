// The options that change scores: a soft cap, ALiBi, sinks and custom masks.

#include <cmath>

#include "attention/conformance.h"
#include "core/check.h"

namespace octavo::attention::test {
namespace {

OCTAVO_CONFORMANCE_SUITE(Scores);

constexpr std::array custom_masks = {CustomMask::tree, CustomMask::full};

TEST_P(Scores, SoftCap) {
  for (const float cap : {0.5F, 5.0F, 50.0F, 3e38F}) {
    SCOPED_TRACE(concat("cap ", cap));
    expect_reference_on_every_route({.soft_cap = cap, .k_scale = 3, .per_head_scales = true});
  }
}

// Each of 70 keys scores 6,400, or minus that.
TEST_P(Scores, SoftCapSaturates) {
  for (const float sign : {1.0F, -1.0F}) {
    const Result result = solve({.requests = {{1, 70}, {40, 70}},
                                 .causal = false,
                                 .soft_cap = 30,
                                 .q = constant(100),
                                 .k = constant(8 * sign)});
    for (const float lse : result.lse) ASSERT_NEAR(lse, 30 * sign + std::log(70.0F), 1e-3);
  }
}

TEST_P(Scores, Alibi) {
  for (const bool causal : {true, false}) {
    SCOPED_TRACE(concat("causal ", causal));
    expect_reference_on_every_route({.causal = causal, .alibi = true, .k_scale = 0.5F});
  }
}

TEST_P(Scores, AlibiWeighsKeysByTheirDistance) {
  const Case c = counting({.requests = {{20, 50}}, .causal = false, .alibi = true});
  const std::vector<float> slopes = c.options().alibi_slopes;
  Result expected;
  for (int position = 30; position < 50; ++position) {
    for (const float slope : slopes) {
      const auto weight = [&](int key) {
        return key < 50 ? std::exp(-slope * std::abs(position - key)) : 0;
      };
      float total = 0;
      for (int key = 0; key < c.head_dim; ++key) total += weight(key);
      for (int key = 0; key < c.head_dim; ++key) expected.out.push_back(weight(key) / total);
      expected.lse.push_back(std::log(total));
    }
  }
  EXPECT_TRUE(is_close(c, solve(c), expected));
}

TEST_P(Scores, SinksCountOnce) {
  for (const Math math : maths) {
    const Case c{.sinks = {7, -2, -INFINITY, 4.5F}, .math = math};
    expect_reference_on_every_route(c);
    for (const Route& route : routes) {
      SCOPED_TRACE(route.name);
      expect_counts(route.shape(c));
    }
  }
}

TEST_P(Scores, SinkIsTheLseOfARowWithoutKeys) {
  expect_counts({.requests = {{1, 0}, {40, 7}}, .sinks = {3, -INFINITY, -50}});
}

TEST_P(Scores, SinksFarFromTheScores) {
  expect_reference({.requests = {{1, 70}, {40, 90}}, .sinks = {1e4F, -1e4F}});
}

TEST_P(Scores, MaskHidesExactlyItsKeys) {
  for (const CustomMask kind : custom_masks) {
    for (const bool causal : {true, false}) {
      SCOPED_TRACE(concat("mask ", static_cast<int>(kind), ", causal ", causal));
      Case c{.causal = causal, .custom_mask = kind, .strided = causal};
      for (const Route& route : routes) expect_counts(route.shape(c));
      c.requests = {{1, 1}, {5, 130}, {0, 9}, {40, 7}, {3, 0}, {129, 257}};
      expect_counts(c);
      c.window = 65;
      expect_counts(c);
    }
  }
}

// Whole steps and splits are hidden, before and after the only key, and some rows see nothing.
TEST_P(Scores, MaskThatLeavesOneKeyOrNone) {
  const Shows one = [](int, int token, int column) {
    return token % 3 != 0 && column == 140 * token % 3000;
  };
  for (const Route& route : routes) {
    SCOPED_TRACE(route.name);
    expect_counts(route.shape({.custom_mask = CustomMask::full, .shows = one}));
  }
}

TEST_P(Scores, AllAtOnceInEveryFormatAndHeadSize) {
  for (const DType cache : cache_formats) {
    for (const int head_dim : {64, 96, 192, 480, 512}) {
      SCOPED_TRACE(concat(cache, ", head size ", head_dim));
      expect_reference({.requests = {{1, 17}, {4, 2100}, {40, 7}, {70, 400}},
                        .head_dim = head_dim,
                        .cache = cache,
                        .soft_cap = 4,
                        .alibi = true,
                        .sinks = {1, -1, 0},
                        .custom_mask = custom_masks[head_dim / 32 % 2],
                        .per_head_scales = true,
                        .padding_rows = 3});
    }
  }
}

}  // namespace
}  // namespace octavo::attention::test
