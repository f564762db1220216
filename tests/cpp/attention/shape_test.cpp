// Head groups, head sizes, page sizes, strides and addresses.

#include <gmock/gmock.h>

#include "attention/conformance.h"
#include "core/check.h"

namespace octavo::attention::test {
namespace {

OCTAVO_CONFORMANCE_SUITE(Shapes);

TEST_P(Shapes, OddHeadGroups) {
  for (const auto& [heads, kv_heads] : {std::pair{40, 8}, {24, 4}, {71, 1}, {3, 3}, {16, 1}}) {
    SCOPED_TRACE(concat(heads, "/", kv_heads, " heads"));
    expect_reference({.requests = {{1, 70}, {2, 33}, {3, 18}, {29, 41}, {1, 1100}},
                      .heads = heads,
                      .kv_heads = kv_heads});
  }
}

TEST_P(Shapes, DraftsLeaveHalfOfAWideTileEmpty) {
  for (const int head_dim : {64, 128, 256}) {
    SCOPED_TRACE(concat("head size ", head_dim));
    expect_reference({.requests = {{3, 900}, {8, 130}, {9, 300}, {4, 4}, {20, 500}, {5, 1500}},
                      .heads = 8,
                      .kv_heads = 1,
                      .head_dim = head_dim});
  }
}

TEST_P(Shapes, OddHeadSizesAreRightOrRefusedByName) {
  for (const DType cache : {DType::e4m3, DType::bf16}) {
    for (const int head_dim : {16, 72, 80, 96, 112, 192, 272, 392, 528}) {
      SCOPED_TRACE(concat(cache, ", head size ", head_dim));
      const Case c{.requests = {{1, 70}, {7, 33}, {40, 90}, {1, 2051}},
                   .head_dim = head_dim,
                   .cache = cache};
      const bool may_refuse = head_dim > 512 || head_dim * size_of(cache) % 16 != 0;
      try {
        expect_reference(c);
      } catch (const InvalidArgument& error) {
        EXPECT_TRUE(may_refuse) << error.what();
        EXPECT_THAT(error.what(), testing::HasSubstr(std::to_string(head_dim)));
      }
    }
  }
}

TEST_P(Shapes, HeadsOf512InGroupsOfEight) {
  for (const DType cache : cache_formats) {
    for (const int kv_heads : {2, 4}) {
      SCOPED_TRACE(concat(cache, ", ", kv_heads, " KV heads"));
      expect_reference({.requests = {{1, 1100}, {2, 33}, {0, 9}, {5, 70}, {23, 23}, {1, 0}},
                        .heads = 8 * kv_heads,
                        .kv_heads = kv_heads,
                        .head_dim = 512,
                        .cache = cache,
                        .per_head_scales = true,
                        .padding_rows = 2});
    }
  }
}

TEST_P(Shapes, PageSizes) {
  for (const int page_size : {1, 3, 16, 64, 256}) {
    SCOPED_TRACE(concat("page size ", page_size));
    expect_reference_on_every_route({.heads = 2, .kv_heads = 1, .page_size = page_size});
    expect_counts({.requests = {{1, 255}, {1, 256}, {1, 257}, {7, 3}, {70, 513}},
                   .window = 200,
                   .page_size = page_size});
  }
}

TEST_P(Shapes, HeadMajorPages) { expect_reference_on_every_route({.layout = Layout::hnd}); }

TEST_P(Shapes, EachKeyFollowedByItsValue) {
  expect_reference_on_every_route({.layout = Layout::paired});
  // So many decodes that their plan asks for one step in flight, which this layout raises.
  Case c{.head_dim = 128, .layout = Layout::paired};
  for (int i = 0; i < 210; ++i) c.requests.push_back({1, 200 + i});
  expect_reference(c);
}

TEST_P(Shapes, FusedQueriesAndInterleavedCache) {
  expect_reference_on_every_route({.layout = Layout::interleaved, .strided = true});
}

TEST_P(Shapes, PaddingRowsAreNeitherReadNorWritten) {
  expect_reference_on_every_route({.heads = 2, .kv_heads = 1, .padding_rows = 70});
}

TEST_P(Shapes, MoreTilesThanWorkers) {
  Case c;
  for (int i = 0; i < 600; ++i) c.requests.push_back({i % 7 == 0 ? 9 : 1, 9 + i % 40});
  expect_reference(c);
}

TEST_P(Shapes, LseIsOptional) {
  for (const Route& route : routes) {
    SCOPED_TRACE(route.name);
    const Case c = route.shape({.heads = 2, .kv_heads = 1});
    const Problem problem(driver(), c);
    Attention attention = make_attention(problem.cache().spec(), c.options());
    attention.plan(problem.table().batch());
    problem.run(attention);
    const Result with_lse = problem.take_result();
    attention.run(problem.q(), problem.cache(), problem.out());
    EXPECT_EQ(problem.take_result().out, with_lse.out);
  }
}

TEST_P(Shapes, PagesOnBothSidesOfTwoAndFourGibibytes) {
  for (const DType dtype : {DType::e4m3, DType::bf16}) {
    SCOPED_TRACE(dtype);
    const Case c{.requests = {{1, 48}, {40, 48}}, .cache = dtype};
    const int page_bytes = c.page_size * 2 * c.kv_heads * c.head_dim * size_of(dtype);
    const auto edge = static_cast<int>((std::int64_t{1} << 31) / page_bytes);
    const Problem problem(driver(), c);
    PageTable table = problem.table();
    table.page_ids = {2 * edge, edge - 1, 2 * edge - 1, edge, 2 * edge + 1, 0};

    // Only the six pages are ever touched. Were an offset to wrap, two of them would collide.
    const device::Tensor pool(driver(), dtype,
                              {2 * edge + 2, c.page_size, 2, c.kv_heads, c.head_dim});
    const KvCache cache = cache_in(pool, Layout::interleaved);
    const Mirror rows(driver(), DType::f32, {2, 96, c.kv_heads, c.head_dim});
    const Mirror slots(driver(), DType::i64, {96});
    for (int i = 0; i < 96; ++i) {
      slots.host.as<std::int64_t>()[i] = table.page_ids[i / 16] * 16 + i % 16;
      for (int head = 0; head < c.kv_heads; ++head) {
        const TensorView pair = rows.host.select(1, i).select(1, head);
        fill_row(pair.select(0, 0), c.k, {i / 48, i % 48, head, 0});
        fill_row(pair.select(0, 1), c.v, {i / 48, i % 48, head, 0});
      }
    }
    rows.upload();
    slots.upload();
    append(cache, rows.resident.select(0, 0), rows.resident.select(0, 1), slots.resident);

    Attention attention = make_attention(cache.spec(), c.options());
    attention.plan(table.batch());
    attention.run(problem.q(), cache, problem.out(), problem.run_options());
    EXPECT_TRUE(is_close(c, problem.take_result(), reference_result(c)));
  }
}

}  // namespace
}  // namespace octavo::attention::test
