// Formats, scales, range and precision.

#include <cmath>
#include <numeric>

#include "attention/conformance.h"
#include "core/codec.h"
#include "core/random.h"

namespace octavo::attention::test {
namespace {

OCTAVO_CONFORMANCE_SUITE(Numbers);

constexpr std::array query_types = {DType::bf16, DType::f16};

/// The value of a byte: in e4m3 for that format, and otherwise in e5m2, which all the rest hold.
float decode(DType cache, int code) {
  const auto byte = static_cast<std::uint8_t>(code);
  return cache == DType::e4m3 ? float(E4M3{byte}) : float(E5M2{byte});
}

TEST_P(Numbers, EveryQueryTypeWithEveryFormat) {
  for (const DType cache : cache_formats) {
    SCOPED_TRACE(cache);
    // `Sanitize.EveryVariantOnEveryRoute` has the BF16 queries.
    expect_reference_on_every_route(
        {.heads = 2, .kv_heads = 1, .query = DType::f16, .cache = cache});
  }
}

TEST_P(Numbers, Float32QueriesAreForTheCpu) {
  for (const DType cache : cache_formats) {
    SCOPED_TRACE(cache);
    const Case c{.requests = {{1, 300}, {40, 90}},
                 .query = DType::f32,
                 .cache = cache,
                 .v = [](const Element& e) { return 2 + std::abs(normal(3)(e)); }};
    if (on_gpu()) {
      EXPECT_THROW(solve(c), InvalidArgument);
    } else {
      EXPECT_TRUE(is_exact(c, solve(c), reference_result(c), 1e-5F));
    }
  }
}

TEST_P(Numbers, EveryFiniteCodePassesThroughV) {
  for (const DType query : query_types) {
    for (const DType cache : cache_formats) {
      for (const int head_dim : {64, 128, 256, 512}) {
        SCOPED_TRACE(concat(query, " over ", cache, ", head size ", head_dim));
        const auto every_code = [=](const Element& e) {
          const float value = decode(cache, (e.head * head_dim + e.channel) % 256);
          return std::isfinite(value) ? value : 0;
        };
        const int heads = std::max(256 / head_dim, 1);
        const Case c{.requests = {{1, 1}, {12, 1}, {40, 1}},
                     .heads = heads,
                     .kv_heads = heads,
                     .head_dim = head_dim,
                     .query = query,
                     .cache = cache,
                     .causal = false,
                     .q = constant(0),
                     .v = every_code};
        Result expected{.out = {}, .lse = std::vector<float>(c.tokens() * c.heads, 0)};
        for (int i = 0; i < c.tokens() * heads * head_dim; ++i) {
          expected.out.push_back(every_code({0, 0, 0, i % 256}));
        }
        EXPECT_TRUE(is_exact(c, solve(c), expected, 0));
      }
    }
  }
}

TEST_P(Numbers, NonFiniteCodesNeverPassForValuesInRange) {
  for (const auto& [cache, largest] : {std::pair{DType::e4m3, 448.0F}, {DType::e5m2, 57344.0F}}) {
    const Case c{.requests = {{1, 1}, {40, 1}}, .head_dim = 256, .cache = cache, .causal = false};
    const Problem problem(driver(), c);
    std::array<std::uint8_t, 256> codes{};
    std::iota(codes.begin(), codes.end(), 0);
    problem.store_value(0, 0, codes.data());
    problem.store_value(1, 0, codes.data());
    Attention attention = make_attention(problem.cache().spec(), c.options());
    attention.plan(problem.table().batch());
    problem.run(attention);
    const Result result = problem.take_result();
    for (int i = 0; i < std::ssize(result.out); ++i) {
      ASSERT_EQ(std::abs(result.out[i]) <= largest, std::isfinite(decode(cache, i % 256)))
          << cache << " code " << i % 256 << " gave " << result.out[i];
    }
  }
}

TEST_P(Numbers, ScalesApplyOnEveryRoute) {
  expect_reference_on_every_route({.k_scale = 0.25F, .v_scale = 0.5F});
  expect_reference_on_every_route({.per_head_scales = true});
  expect_reference_on_every_route({.cache = DType::bf16,
                                   .softmax_scale = 0.3F,
                                   .k_scale = 0.25F,
                                   .v_scale = 0.5F,
                                   .per_head_scales = true});
}

// Two keys with scores 0 and 2 × 0.25 × softmax_scale = ln 3 weigh 1/4 and 3/4.
TEST_P(Numbers, ScalesGiveAKnownAnswer) {
  const Case c{.requests = {{1, 2}, {40, 2}},
               .query = DType::f16,
               .causal = false,
               .softmax_scale = 2 * std::log(3.0F),
               .k_scale = 0.25F,
               .v_scale = 0.5F,
               .q = [](const Element& e) { return e.channel == 5 ? 1.0F : 0.0F; },
               .k = [](const Element& e) { return e.token == 1 ? 2.0F : 0.0F; },
               .v = [](const Element& e) { return e.token == 1 ? 12.0F : 4.0F; }};
  const std::size_t rows = c.tokens() * c.heads;
  const Result expected{std::vector<float>(rows * c.head_dim, 5),
                        std::vector<float>(rows, std::log(4.0F))};
  EXPECT_TRUE(is_close(c, solve(c), expected));
}

TEST_P(Numbers, QueriesOutsideTheRangeOfFloat16) {
  for (const DType cache : {DType::e4m3, DType::f16}) {
    for (const float size : {0x1p40F, 0x1p-40F}) {
      SCOPED_TRACE(concat(cache, ", queries of size ", size));
      expect_reference_on_every_route(
          {.heads = 2,
           .kv_heads = 1,
           .cache = cache,
           .softmax_scale = 0.125F / size,
           .q = [size, unit = normal(1)](const Element& e) { return size * unit(e); }});
    }
  }
}

TEST_P(Numbers, AHugeQueryLeavesItsNeighboursAlone) {
  expect_reference_on_every_route({.q = [unit = normal(1)](const Element& e) {
    constexpr std::array sizes = {0x1p17F, 1.0F, 0x1p-100F, 1.0F, 0.0F};
    return sizes[(e.token + e.head) % sizes.size()] * unit(e);
  }});
}

TEST_P(Numbers, KeysAndValuesFillTheFormatsRange) {
  for (const auto& [cache, size] : {std::pair{DType::e4m3, 128.0F}, {DType::e5m2, 16384.0F}}) {
    SCOPED_TRACE(cache);
    const auto large = [size = size](std::uint64_t seed) -> Fill {
      return [size, unit = normal(seed)](const Element& e) { return size * unit(e); };
    };
    expect_reference_on_every_route({.heads = 2,
                                     .kv_heads = 1,
                                     .cache = cache,
                                     .k_scale = 1 / size,
                                     .v_scale = 1 / size,
                                     .k = large(2),
                                     .v = large(3)});
  }
}

// The 8,191 small probabilities weigh as much as the large one.
TEST_P(Numbers, SmallProbabilitiesAreKept) {
  for (const auto& [tokens, allow_splits] : {std::pair(40, false), {40, true}, {20, true}}) {
    for (const int peak : {0, 8100}) {
      SCOPED_TRACE(
          concat(tokens, " tokens, peak at ", peak, allow_splits ? ", split" : ", unsplit"));
      Case c{.requests = {{1, 8192}, {tokens, 8192}},
             .heads = 1,
             .kv_heads = 1,
             .causal = false,
             .allow_splits = allow_splits,
             .softmax_scale = 1.0F,
             .q = [](const Element& e) { return e.channel == 0 ? 3.0F : 0.0F; },
             .k = [peak](const Element& e) { return e.token == peak ? 3.0F : 0.0F; },
             .v = constant(1)};
      const Result expected{std::vector<float>(c.tokens() * c.head_dim, 1),
                            std::vector<float>(c.tokens(), std::log(std::exp(9.0F) + 8191))};
      for (const Math math : maths) {
        c.math = math;
        EXPECT_TRUE(is_close(c, solve(c), expected));
      }
    }
  }
}

/// With Q = 0, each row of a one-head causal request is the mean of the values up to its position.
Result running_means(const Case& c) {
  Result result;
  for (int request = 0; request < std::ssize(c.requests); ++request) {
    const auto [queries, keys] = c.requests[request];
    std::vector<double> sums(c.head_dim);
    for (int key = 0; key < keys; ++key) {
      for (int d = 0; d < c.head_dim; ++d) sums[d] += c.v({request, key, 0, d});
      if (key < keys - queries) continue;
      for (const double sum : sums) result.out.push_back(static_cast<float>(sum / (key + 1)));
      result.lse.push_back(std::log(static_cast<float>(key + 1)));
    }
  }
  return result;
}

TEST_P(Numbers, ErrorDoesNotGrowWithLength) {
  // The reference treats every row alike and is slow, so two rows do for it.
  const int queries = GetParam() == "reference" ? 2 : 128;
  for (const auto& [cache, steps] : {std::pair{DType::e4m3, 8}, {DType::f16, 1024}}) {
    const auto one_to_two = [steps = steps](const Element& e) {
      const auto step = random_bits(e.token, e.channel) % (steps + 1);
      return 1 + static_cast<float>(step) / static_cast<float>(steps);
    };
    Case c{.requests = {{queries, 1024}, {queries, 131072}, {1, 131072}},
           .heads = 1,
           .kv_heads = 1,
           .query = DType::f16,
           .cache = cache,
           .allow_splits = false,
           .q = constant(0),
           .k = constant(1),
           .v = one_to_two};
    const Result expected = running_means(c);
    for (const Math math : maths) {
      c.math = math;
      EXPECT_TRUE(is_exact(c, solve(c), expected, 0x1p-10F)) << cache;
    }
  }
}

}  // namespace
}  // namespace octavo::attention::test
