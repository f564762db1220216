// FP8 queries, and `fast` math, which on Hopper has wide tiles of its own.

#include <cmath>

#include "attention/conformance.h"
#include "core/check.h"

namespace octavo::attention::test {
namespace {

OCTAVO_CONFORMANCE_SUITE(FastMath);

TEST_P(FastMath, Fp8QueriesWithEveryFormat) {
  for (const DType cache : cache_formats) {
    SCOPED_TRACE(cache);
    expect_reference_on_every_route(
        {.heads = 2,
         .kv_heads = 1,
         .head_dim = 80,
         .query = DType::e4m3,
         .cache = cache,
         .softmax_scale = 0x1p-10F,
         .strided = true,
         .q = [unit = normal(1)](const Element& e) { return 100 * unit(e); }});
  }
}

TEST_P(FastMath, MixedBatchWithEveryOption) {
  for (const DType query : {DType::bf16, DType::f16, DType::e4m3}) {
    for (const int head_dim : {64, 80, 128, 256, 512}) {
      SCOPED_TRACE(concat(query, " queries, head size ", head_dim));
      expect_reference({.requests = {{1, 17}, {40, 7}, {0, 40}, {70, 900}, {30, 0}, {150, 150}},
                        .heads = 6,
                        .head_dim = head_dim,
                        .query = query,
                        .window = 300,
                        .math = Math::fast,
                        .per_head_scales = true,
                        .page_size = 3,
                        .padding_rows = 2});
    }
  }
}

TEST_P(FastMath, EveryKeyCountsOnceInQueuesOfManyTiles) {
  const int tokens = on_gpu() ? 3000 : 150;
  for (const bool allow_splits : {false, true}) {
    expect_counts({.requests = {{tokens, tokens + 77}, {20, 1}, {33, 257}},
                   .heads = 16,
                   .head_dim = 128,
                   .allow_splits = allow_splits,
                   .math = Math::fast});
  }
}

// Scores are exact here, and change by 30 or more from each 128 keys to the next.
TEST_P(FastMath, ScoresThatRiseAndFallSteeply) {
  for (const float sign : {1.0F, -1.0F}) {
    SCOPED_TRACE(sign);
    expect_reference_on_every_route(
        {.heads = 2,
         .kv_heads = 1,
         .math = Math::fast,
         .softmax_scale = 30.0F,
         .q = [sign](const Element& e) { return e.channel == 0 ? sign : 0.0F; },
         .k = [](const Element& e) { return std::exp2(static_cast<float>(e.token / 128 % 5)); }});
  }
}

// Beside the peak, FP8 would flush these weights to 0. Only they carry a value.
TEST_P(FastMath, ProbabilitiesFarBelowThePeakAreKept) {
  constexpr int keys = 32768;
  const Case c{.requests = {{40, keys}},
               .heads = 1,
               .kv_heads = 1,
               .causal = false,
               .allow_splits = false,
               .math = Math::fast,
               .softmax_scale = 1.0F,
               .q = [](const Element& e) { return e.channel == 0 ? 4.0F : 0.0F; },
               .k = [](const Element& e) { return e.token == 0 ? 4.0F : 0.0F; },
               .v = [](const Element& e) { return e.token == 0 ? 0.0F : 1.0F; }};
  const float total = std::exp(16.0F) + (keys - 1);
  const Result expected{std::vector<float>(c.tokens() * c.head_dim, (keys - 1) / total),
                        std::vector<float>(c.tokens(), std::log(total))};
  EXPECT_TRUE(is_close(c, solve(c), expected));
}

}  // namespace
}  // namespace octavo::attention::test
