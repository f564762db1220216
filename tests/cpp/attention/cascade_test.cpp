// Merging states by their LSE, and the cascade that is built on it.

#include <gmock/gmock.h>

#include <cmath>

#include "attention/conformance.h"
#include "attention/resident_batch.h"
#include "core/check.h"
#include "core/codec.h"

namespace octavo::attention::test {
namespace {

OCTAVO_CONFORMANCE_SUITE(Merge);
OCTAVO_CONFORMANCE_SUITE(Cascade);
OCTAVO_CONFORMANCE_SUITE(SanitizeCascade);

// Part p has the value p + channel % 8 and the weight p + 1, far above what exp can take. Token 0
// saw no key in part 0, and token 1 none in any part; their values there are NaN.
TEST_P(Merge, WeighsEachPartByItsLse) {
  constexpr int tokens = 3, heads = 5, head_dim = 264;
  for (const int count : {1, 2, max_merged_states}) {
    SCOPED_TRACE(concat(count, " states"));
    const Mirror outs(driver(), DType::f16, {tokens, count, heads, head_dim});
    const Mirror lses(driver(), DType::f32, {heads, tokens, count});
    const auto first_part = [count](int token) { return token == 0 ? 1 : token == 1 ? count : 0; };
    const auto state = [](const TensorView& out, const TensorView& lse, int part) {
      return State{out.select(1, part), lse.select(2, part).transpose(0, 1)};
    };
    const auto row = [](const TensorView& view, int index) {
      return view.select(0, index / heads).select(0, index % heads);
    };
    const auto lse_at = [](const State& s, int index) -> float& {
      return s.lse.as<float>()[index / heads * s.lse.strides[0] + index % heads * s.lse.strides[1]];
    };
    std::vector<State> parts;
    for (int part = 0; part < count; ++part) {
      parts.push_back(state(outs.resident, lses.resident, part));
      const State host = state(outs.host, lses.host, part);
      for (int i = 0; i < tokens * heads; ++i) {
        const bool seen = part >= first_part(i / heads);
        lse_at(host, i) = seen ? 200 + std::log(part + 1.0F) : -INFINITY;
        if (seen)
          fill_row(row(host.out, i), [&](const Element& e) { return part + e.channel % 8; }, {});
      }
    }
    outs.upload();
    lses.upload();
    merge(parts, parts[0]);
    outs.download();
    lses.download();

    const State merged = state(outs.host, lses.host, 0);
    Result actual, expected;
    for (int i = 0; i < tokens * heads; ++i) {
      float total = 0, weighted = 0;
      for (int part = first_part(i / heads); part < count; ++part) {
        total += part + 1;
        weighted += part * (part + 1);
      }
      for (int channel = 0; channel < head_dim; ++channel) {
        actual.out.push_back(static_cast<float>(row(merged.out, i).as<Float16>()[channel]));
        expected.out.push_back(total > 0 ? weighted / total + channel % 8 : 0);
      }
      actual.lse.push_back(lse_at(merged, i));
      expected.lse.push_back(200 + std::log(total));
    }
    EXPECT_TRUE(is_exact({.heads = heads, .head_dim = head_dim}, actual, expected, 0x1p-10F));
  }
}

Case sharing(Case c) {
  c.requests = {{1, 641}, {3, 700}, {0, 640}, {40, 680}, {1, 1500}};
  c.requests.resize(30, {1, 650});
  c.shared_pages = 40;
  c.cascade = true;
  return c;
}

TEST_P(SanitizeCascade, EqualsThePlainCall) {
  for (const DType cache : cache_formats) {
    SCOPED_TRACE(cache);
    expect_reference(sharing({.cache = cache, .per_head_scales = true, .padding_rows = 2}));
  }
  expect_reference(sharing({.query = DType::f16, .causal = false, .strided = true}));
  expect_reference(sharing({.query = DType::e4m3, .math = Math::fast}));
}

// The run has 28 rows, so on Hopper it is a medium tile, and so are the last request's own keys.
TEST_P(SanitizeCascade, OfFewRows) {
  for (const int head_dim : {64, 128}) {
    for (const std::vector<float>& sinks : {std::vector<float>(), {6, 0}}) {
      SCOPED_TRACE(concat("head size ", head_dim, ", ", sinks.size(), " sinks"));
      Case c = sharing({.head_dim = head_dim, .sinks = sinks});
      c.requests = {{1, 641}, {3, 2700}, {10, 660}};
      expect_reference(c);
    }
  }
}

TEST_P(Cascade, WithHeadsOf512) {
  for (const DType cache : {DType::e4m3, DType::bf16}) {
    SCOPED_TRACE(cache);
    expect_reference(sharing({.heads = 8, .kv_heads = 1, .head_dim = 512, .cache = cache}));
  }
}

TEST_P(Cascade, WithACapSinksAndATree) {
  expect_reference(sharing({.soft_cap = 2, .sinks = {6, 0}, .custom_mask = CustomMask::tree}));
}

/// Two system prompts, each with some conversations, each with some completions. Pages are made
/// common in the table alone, since any stored keys will do.
void share_in_a_tree(const ResidentBatch& resident, int requests, int page_size) {
  struct Branch {
    int requests;
    int keys;
  };
  for (int request = 1; request < requests; ++request) {
    int common = 0;
    for (const Branch branch : {Branch{48, 2000}, Branch{24, 6000}, Branch{3, 9000}}) {
      if (request % branch.requests != 0) common = branch.keys / page_size;
    }
    for (int column = 0; column < common; ++column) {
      resident.page_id(request, column) = resident.page_id(request - 1, column);
    }
    resident.common_pages.host.as<std::int32_t>()[request] = common;
  }
  resident.upload();
}

TEST_P(Cascade, NestedRunsInOneLaunchEqualThePlainCall) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU reads common pages once";
  Case c{.heads = 16, .kv_heads = 4, .query = DType::f16, .cascade = true};
  for (int i = 0; i < 96; ++i) c.requests.push_back({i % 7 == 0 ? 3 : 1, 9100 + 5 * i});
  c.requests.push_back({300, 300});
  const Problem problem(driver(), c);
  const ResidentBatch resident(driver(), c, problem, Form::seats);
  share_in_a_tree(resident, 96, c.page_size);
  Attention attention = make_attention(problem.cache().spec(), c.options());
  const auto solve = [&](const DeviceBatch& batch) {
    attention.plan_on_device(batch);
    problem.run(attention);
    return problem.take_result();
  };
  DeviceBatch apart = resident.batch();
  apart.common_pages = {};
  const Result plain = solve(apart);
  const Result shared = solve(resident.batch());
  EXPECT_NO_THROW(attention.check());
  EXPECT_TRUE(is_close(c, shared, plain));
  EXPECT_FALSE(same_bits(shared.out, plain.out)) << "nothing was shared";
  EXPECT_TRUE(same_bits(solve(resident.batch()).out, shared.out));
}

// The planner looks for runs before it knows that the batch is malformed.
TEST_P(SanitizeCascade, RunsInAMalformedBatchAreNotFollowed) {
  const Case c = sharing({});
  const Problem problem(driver(), c);
  const ResidentBatch resident(driver(), c, problem, Form::table);
  Attention attention = make_attention(problem.cache().spec(), c.options());
  for (int i = 0; i <= std::ssize(c.requests); ++i) {
    resident.query_offsets.host.as<std::int32_t>()[i] = i % 5;
  }
  resident.upload();
  attention.plan_on_device(resident.batch());
  problem.run(attention);
  EXPECT_THAT(problem.take_result().out, testing::Each(testing::IsNan()));
  EXPECT_THROW(attention.check(), InvalidArgument);
}

TEST_P(SanitizeCascade, PagesThatAreNotCommonAreReported) {
  const Case c = sharing({});
  const Problem problem(driver(), c);
  const ResidentBatch resident(driver(), c, problem, Form::table);
  Attention attention = make_attention(problem.cache().spec(), c.options());
  resident.page_id(7, 33) = resident.page_id(7, 32);
  resident.upload();
  attention.plan_on_device(resident.batch());
  problem.run(attention);
  EXPECT_THAT(problem.take_result().out, testing::Each(testing::IsNan()));
  EXPECT_THAT([&] { attention.check(); },
              testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(
                  "request 7 has 40 common_pages, but only 33 are those of the request before")));
}

TEST_P(Cascade, OneGraphServesAnyPrefixAndNeedsNoLse) {
  const Case c = sharing({.padding_rows = 2});
  const Problem problem(driver(), c);
  Attention attention = make_attention(problem.cache().spec(), c.options());
  const auto stream = driver().make_stream();
  attention.plan(problem.table().subset(2, 1).batch(), *stream);
  const device::Graph graph = driver().capture(*stream, [&] {
    attention.run(problem.q(), problem.cache(), problem.out(), {.allow_padding = true}, *stream);
  });
  Result expected = reference_result(c);
  PageTable table = problem.table();
  for (const int shared_pages : {40, 0, 7}) {
    table.shared_pages = shared_pages;
    attention.plan(table.batch(), *stream);
    graph(*stream);
    Result actual = problem.take_result(*stream);
    actual.lse = expected.lse;
    EXPECT_TRUE(is_close(c, actual, expected)) << shared_pages << " shared pages";
  }
}

}  // namespace
}  // namespace octavo::attention::test
