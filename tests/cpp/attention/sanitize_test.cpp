// Small cases that reach every attention kernel. With `SanitizeAppend`, they are the subset to run
// under compute-sanitizer: --gtest_filter='Sanitize*cuda'.

#include <algorithm>

#include "attention/conformance.h"
#include "core/check.h"

namespace octavo::attention::test {
namespace {

OCTAVO_CONFORMANCE_SUITE(Sanitize);

TEST_P(Sanitize, EveryVariantOnEveryRoute) {
  for (const int head_dim : {64, 128, 256, 512}) {
    for (const DType cache : cache_formats) {
      SCOPED_TRACE(concat(cache, ", head size ", head_dim));
      expect_reference_on_every_route(
          {.heads = 2, .kv_heads = 1, .head_dim = head_dim, .cache = cache});
    }
  }
}

TEST_P(Sanitize, AMergeInSeveralBlocks) {
  const Case c{.requests = {{1, 20000}}, .heads = 3, .kv_heads = 1, .head_dim = 256};
  EXPECT_TRUE(is_close(c, solve(c), reference_result(c)));
}

// Each tile has many splits. The last one's rows reach both of Hopper's consumers.
TEST_P(Sanitize, AWideTilesMergeInSeveralBlocks) {
  for (const int head_dim : {64, 128, 256, 512}) {
    const Case c{.requests = {{12, 6000}}, .heads = 3, .kv_heads = 1, .head_dim = head_dim};
    EXPECT_TRUE(is_close(c, solve(c), reference_result(c))) << head_dim;
  }
  const Case c{
      .requests = {{35, 60000}}, .heads = 2, .kv_heads = 1, .head_dim = 64, .sinks = {9, -2}};
  EXPECT_TRUE(is_close(c, solve(c), reference_result(c)));
}

// On Hopper, tiles of up to 16 and of up to 32 rows share their queues and their partials.
TEST_P(Sanitize, MediumTilesAmongNarrowOnes) {
  for (const int head_dim : {64, 80, 128}) {
    SCOPED_TRACE(concat("head size ", head_dim));
    const Case c{.requests = {{7, 12000}, {1, 3000}, {10, 70}, {5, 3000}, {6, 0}, {8, 2500}},
                 .heads = 3,
                 .kv_heads = 1,
                 .head_dim = head_dim};
    expect_reference(c);
    const Problem problem(driver(), c);
    Attention attention = make_attention(problem.cache().spec(), c.options());
    const Plan plan = problem.plan(attention);
    EXPECT_TRUE(plan.wide_tiles == 0 || !plan.kernels.starts_with("cuda wgmma")) << plan;
  }
}

TEST_P(Sanitize, EveryVariantWithScoreOptions) {
  for (const int head_dim : {64, 128, 256, 512}) {
    for (const DType cache : cache_formats) {
      SCOPED_TRACE(concat(cache, ", head size ", head_dim));
      expect_reference_on_every_route({.heads = 2,
                                       .kv_heads = 1,
                                       .head_dim = head_dim,
                                       .cache = cache,
                                       .soft_cap = 5,
                                       .alibi = true,
                                       .sinks = {1, -2},
                                       .custom_mask = CustomMask::full});
    }
  }
}

TEST_P(Sanitize, FastMath) {
  for (const int head_dim : {64, 128, 256}) {
    SCOPED_TRACE(concat("head size ", head_dim));
    Case c{.heads = 2, .kv_heads = 1, .head_dim = head_dim, .math = Math::fast, .k_scale = 0.5F};
    expect_reference_on_every_route(c);
    c.requests = {{1, 17}, {70, 200}, {129, 129}};
    expect_counts(c);
  }
}

// With this many keys, a GPU's warps use only the start of their rings.
TEST_P(Sanitize, LongDecode) {
  expect_reference({.requests = {{1, 100000}}, .heads = 2, .kv_heads = 1, .head_dim = 128});
}

TEST_P(Sanitize, Fp8Queries) {
  expect_reference({.requests = {{1, 17}, {40, 200}}, .head_dim = 80, .query = DType::e4m3});
}

TEST_P(Sanitize, MixedBatchInSeveralOrders) {
  Case c{.requests = {{1, 17}, {33, 33}, {1, 4097}, {128, 1000}, {1, 1}},
         .heads = 2,
         .kv_heads = 1,
         .head_dim = 128};
  for (int order = 0; order < 3; ++order) {
    SCOPED_TRACE(concat("order ", order));
    expect_reference(c);
    std::rotate(c.requests.begin(), c.requests.begin() + 2 + order, c.requests.end());
    std::swap(c.requests[1], c.requests[4]);
  }
}

TEST_P(Sanitize, PaddedHeadWithWindowAndEmptyRows) {
  expect_reference({.requests = {{1, 0}, {40, 7}, {0, 40}, {2, 300}, {20, 200}},
                    .head_dim = 80,
                    .window = 70,
                    .page_size = 3,
                    .padding_rows = 2});
}

}  // namespace
}  // namespace octavo::attention::test
