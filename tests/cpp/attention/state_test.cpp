// What an `Attention` keeps between calls: its plan, its workspace, and graphs that point at them.

#include <cmath>

#include "attention/conformance.h"
#include "core/check.h"

namespace octavo::attention::test {
namespace {

OCTAVO_CONFORMANCE_SUITE(State);

TEST_P(State, PlanDescribesTheBatch) {
  const Case c{.requests = {{1, 17}, {33, 33}, {0, 5}}};
  const Problem problem(driver(), c);
  Attention attention = make_attention(problem.cache().spec(), c.options());
  const Plan plan = attention.plan(problem.table().batch());
  EXPECT_EQ(plan.requests, 3);
  EXPECT_EQ(plan.query_tokens, 34);
  EXPECT_GT(plan.narrow_tiles + plan.wide_tiles, 0);
  EXPECT_GT(plan.workers, 0);
  EXPECT_EQ(plan.kernels, attention.kernels());
  EXPECT_TRUE(plan.kernels.starts_with(GetParam())) << plan;
}

TEST_P(State, NanInTheWorkspaceDoesNotLeak) {
  for (const Route& route : routes) {
    SCOPED_TRACE(route.name);
    Case clean = route.shape({.heads = 2, .kv_heads = 1, .cache = DType::bf16, .min_pages = 400});
    clean.allow_splits = true;
    Case poison = clean;
    poison.requests = {{8, 3000}, {on_gpu() ? 64 : 9, 3000}};
    poison.v = constant(std::nanf(""));

    const Problem first(driver(), poison);
    Attention attention = make_attention(first.cache().spec(), clean.options());
    const Plan plan = attention.plan(first.table().batch());
    EXPECT_TRUE(!on_gpu() || plan.splits > 0) << plan;
    first.run(attention);

    const Problem second(driver(), clean);
    attention.plan(second.table().batch());
    second.run(attention);
    EXPECT_TRUE(is_close(clean, second.take_result(), reference_result(clean)));
  }
}

TEST_P(State, ManySplitsOfADecodeMergeAlikeEveryTime) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU merges them in several blocks";
  for (const auto& [head_dim, heads] : {std::pair{64, 1}, {96, 5}, {256, 8}, {512, 16}}) {
    SCOPED_TRACE(concat(heads, " heads of ", head_dim));
    // Chunks make some blocks late.
    for (const std::vector<Request>& requests :
         {std::vector<Request>{{1, 40001}}, {{1, 700}, {1, 30000}, {1, 9000}, {200, 3000}}}) {
      const Case c{.requests = requests,
                   .heads = heads,
                   .kv_heads = 1,
                   .head_dim = head_dim,
                   .sinks = {0.5F}};
      const Problem problem(driver(), c);
      Attention attention = make_attention(problem.cache().spec(), c.options());
      EXPECT_GT(attention.plan(problem.table().batch()).splits, 16);
      problem.run(attention);
      const Result first = problem.take_result();
      EXPECT_TRUE(is_close(c, first, reference_result(c)));
      for (int again = 0; again < 5; ++again) {
        problem.run(attention);
        EXPECT_TRUE(same_bits(problem.take_result().out, first.out));
      }
    }
  }
}

TEST_P(State, GraphFollowsEachNewPlan) {
  for (const Math math : maths) {
    Case c{.requests = std::vector<Request>(8, {1, 16}), .math = math, .padding_rows = 1};
    c.requests.insert(c.requests.end(), {{1, 65536}, {33, 33}, {100, 300}, {1, 17}, {9, 3000}});
    const Problem problem(driver(), c);
    Attention attention = make_attention(problem.cache().spec(), c.options());
    const auto owned_stream = driver().make_stream();
    const Stream stream = *owned_stream;

    attention.plan(problem.table().subset(0, 8).batch(), stream);
    const device::Graph graph = driver().capture(stream, [&] { problem.run(attention, stream); });

    for (const auto& [first, count] : {std::pair{8, 1}, {9, 4}, {0, 8}, {0, 0}, {0, 13}}) {
      SCOPED_TRACE(concat(count, " requests from ", first));
      const Plan plan = attention.plan(problem.table().subset(first, count).batch(), stream);
      problem.run(attention, stream);
      const Result direct = problem.take_result(stream);
      for (int row = 0; row < std::ssize(direct.lse); ++row) {
        ASSERT_EQ(std::isfinite(direct.lse[row]), row < plan.query_tokens * c.heads) << row;
      }
      for (int replay = 0; replay < 2; ++replay) {
        graph(stream);
        const Result replayed = problem.take_result(stream);
        EXPECT_TRUE(same_bits(replayed.out, direct.out) && same_bits(replayed.lse, direct.lse));
      }
    }
    graph(stream);
    EXPECT_TRUE(is_close(c, problem.take_result(stream), reference_result(c)));
  }
}

TEST_P(State, PlansQueuedWithoutAWaitDoNotOverwriteEachOther) {
  std::vector<Case> cases;
  std::vector<Problem> problems;
  for (int i = 0; i < 8; ++i) {
    cases.push_back({.requests = {{1 + i, 2100 - 250 * i}, {30 - i, 40 + i}}, .min_pages = 200});
    problems.emplace_back(driver(), cases.back());
  }
  Attention attention = make_attention(problems[0].cache().spec(), cases[0].options());
  const auto stream = driver().make_stream();

  // Tens of milliseconds of work, so that the host is far ahead of a GPU.
  const std::size_t ballast_bytes = on_gpu() ? 1 << 30 : 1;
  const device::Allocation ballast = driver().allocate(ballast_bytes);
  for (int i = 0; i < 100; ++i) driver().fill(ballast.get(), i, ballast_bytes, *stream);

  for (const Problem& problem : problems) {
    PageTable table = problem.table();
    attention.plan(table.batch(), *stream);
    std::fill(table.page_ids.begin(), table.page_ids.end(), 0);  // `plan` has made its copy
    problem.run(attention, *stream);
  }
  for (std::size_t i = 0; i < cases.size(); ++i) {
    EXPECT_TRUE(is_close(cases[i], problems[i].take_result(*stream), reference_result(cases[i])))
        << "plan " << i;
  }
}

TEST_P(State, RefusedBatchLeavesThePreviousPlan) {
  const Case c{.requests = {{1, 70}, {20, 33}}};
  const Problem problem(driver(), c);
  Attention attention = make_attention(problem.cache().spec(), c.options());
  attention.plan(problem.table().batch());
  PageTable bad = problem.table().subset(0, 1);
  bad.page_ids[4] = -1;
  EXPECT_THROW(attention.plan(bad.batch()), InvalidArgument);
  problem.run(attention);
  EXPECT_TRUE(is_close(c, problem.take_result(), reference_result(c)));
}

// Only a GPU has a workspace to overflow, so the other back ends get shorter requests.
TEST_P(State, WorkspaceKeepsItsStatedBound) {
  const int shrink = on_gpu() ? 1 : 32;
  Case long_chunk{.requests = {{512 / shrink, 131072 / shrink / shrink}},
                  .heads = 96,
                  .kv_heads = 8,
                  .head_dim = 128};
  Case many_heads{.requests = std::vector<Request>(48, {1, 640 / shrink}),
                  .heads = 20,
                  .kv_heads = 20,
                  .head_dim = 128};
  many_heads.requests.push_back({464 / shrink, 550 / shrink});

  for (const Case& c : {long_chunk, many_heads}) {
    SCOPED_TRACE(concat(c.heads, "/", c.kv_heads, " heads"));
    const Problem problem(driver(), counting(c));
    Attention attention = make_attention(problem.cache().spec(), c.options());
    const std::size_t bytes = attention.workspace_bytes();
    EXPECT_LE(bytes, on_gpu() ? 64U << 20 : 0);
    attention.plan(problem.table().batch());
    problem.run(attention);
    EXPECT_TRUE(is_exact(c, problem.take_result(), counted_result(c), 0x1p-8F));
    EXPECT_EQ(attention.workspace_bytes(), bytes);
  }
}

}  // namespace
}  // namespace octavo::attention::test
