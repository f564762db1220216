// K and V without pages, and caches whose number of pages is left open.

#include <gmock/gmock.h>

#include "attention/conformance.h"
#include "core/check.h"

namespace octavo::attention::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

OCTAVO_CONFORMANCE_SUITE(Ragged);

TEST_P(Ragged, EveryFormatOnEveryRoute) {
  for (const DType cache : cache_formats) {
    SCOPED_TRACE(cache);
    expect_reference_on_every_route({.cache = cache, .layout = Layout::ragged});
  }
}

TEST_P(Ragged, RequestsSeeOnlyTheirOwnRows) {
  for (const int rounded_to : {1, 16}) {
    expect_counts({.requests = {{1, 17}, {33, 33}, {2, 0}, {0, 5}, {40, 7}, {128, 1000}, {1, 1}},
                   .causal = false,
                   .page_size = rounded_to,
                   .layout = Layout::ragged});
  }
}

TEST_P(Ragged, NoKeysAtAll) {
  const Case c{.requests = {{3, 0}}, .layout = Layout::ragged};
  const Problem problem(driver(), c);
  const TensorView nothing = TensorView::dense(nullptr, c.cache, driver().device(), {0, 2, 64});
  Attention attention = make_attention(problem.cache().spec(), c.options());
  problem.plan(attention);
  attention.run(problem.q(), {nothing, nothing}, problem.out(), problem.run_options());
  EXPECT_TRUE(is_exact(c, problem.take_result(), counted_result(c), 0));
}

TEST_P(Ragged, OpenSpecTakesAnyCacheThatHoldsThePlansPages) {
  Attention attention =
      make_attention({driver().device(), DType::e4m3, 0, 16, 2, 64}, {.num_heads = 4});
  for (const int pages : {20, 300}) {
    const Case c{.requests = {{1, 70}, {20, 33}}, .min_pages = pages};
    const Problem problem(driver(), c);
    problem.plan(attention);
    problem.run(attention);
    EXPECT_TRUE(is_close(c, problem.take_result(), reference_result(c)));

    PageTable table = problem.table();
    table.page_ids[0] = -1;
    EXPECT_THAT([&] { attention.plan(table.batch()); },
                ThrowsMessage<InvalidArgument>(HasSubstr("names page -1")));
    table.page_ids[0] = pages;
    attention.plan(table.batch());
    EXPECT_THAT([&] { problem.run(attention); },
                ThrowsMessage<InvalidArgument>(HasSubstr(concat("needs ", pages + 1, " pages"))));
  }
}

TEST_P(Ragged, PlanCannotLeadAGraphPastItsRows) {
  const Case c{.requests = {{1, 20}}, .page_size = 1, .layout = Layout::ragged};
  const Problem problem(driver(), c);
  Attention attention = make_attention(problem.cache().spec(), c.options());
  problem.plan(attention);
  driver().synchronize({});
  const auto stream = driver().make_stream();
  const device::Graph graph = driver().capture(*stream, [&] { problem.run(attention, *stream); });
  const std::array query_offsets = {0, 1};
  const std::array kv_offsets = {0, 24};
  const auto replay_too_long = [&] {
    attention.plan_ragged({query_offsets, kv_offsets}, *stream);
    graph(*stream);
  };
  EXPECT_THAT(replay_too_long, ThrowsMessage<InvalidArgument>(HasSubstr("needs 24 rows")));
}

}  // namespace
}  // namespace octavo::attention::test
