// With `batch_invariant`, a token's bits depend on its own query and keys alone.

#include <gmock/gmock.h>

#include <vector>

#include "attention/conformance.h"
#include "core/check.h"

namespace octavo::attention::test {
namespace {

class Invariance : public Conformance {
 protected:
  static constexpr int tokens = 700;

  /// The tokens [begin, end) of one long request, with `neighbours` after it. Its queries and its
  /// keys grow now and then, so that rows rescale their sums at steps of their own.
  Result solve_part(Case c, int begin, int end, const std::vector<Request>& neighbours) const {
    c.requests = {{end - begin, end}};
    c.requests.insert(c.requests.end(), neighbours.begin(), neighbours.end());
    c.q = [begin, usual = c.q](Element at) {
      at.token += begin;
      return usual(at) * (at.token % 3 == 0 ? 3.0F : 1.0F);
    };
    c.k = [usual = c.k](const Element& at) { return usual(at) * (at.token % 190 == 150 ? 6 : 1); };
    Result result = solve(c);
    result.lse.resize(std::size_t(end - begin) * c.heads);
    result.out.resize(result.lse.size() * c.head_dim);
    return result;
  }

  /// For the `tokens` from `first` on.
  bool is_invariant(const Case& c, int first = 0) const {
    const Result whole = solve_part(c, first, first + tokens, {});
    Result joined;
    int begin = first;
    for (const int done : {1, 130, 131, 135, 384, 385, 420, 699, tokens}) {
      const int end = first + done;
      const Result part = solve_part(c, begin, end, {{1, 900}, {end % 40, 100}});
      joined.out.insert(joined.out.end(), part.out.begin(), part.out.end());
      joined.lse.insert(joined.lse.end(), part.lse.begin(), part.lse.end());
      begin = end;
    }
    return same_bits(joined.out, whole.out) && same_bits(joined.lse, whole.lse);
  }
};

INSTANTIATE_TEST_SUITE_P(, Invariance, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(Invariance, DecodesAndChunksOfAnySizeAgree) {
  for (const int head_dim : {64, 128, 256, 512}) {
    for (const DType cache : {DType::e4m3, DType::bf16}) {
      SCOPED_TRACE(concat(cache, " heads of ", head_dim));
      EXPECT_TRUE(is_invariant({.heads = 3,
                                .kv_heads = 1,
                                .head_dim = head_dim,
                                .cache = cache,
                                .batch_invariant = true}));
    }
  }
}

TEST_P(Invariance, AlsoWithAWindowACapSlopesAndSinks) {
  EXPECT_TRUE(is_invariant({.window = 200, .batch_invariant = true}));
  EXPECT_TRUE(is_invariant({.window = 5, .sinks = {2, -1}, .batch_invariant = true}));
  EXPECT_TRUE(is_invariant({.soft_cap = 20, .alibi = true, .batch_invariant = true}));
}

TEST_P(Invariance, AlsoWhereADecodeIsSplitAndAChunkIsNot) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU's segments are short enough for the tests above";
  constexpr int first = 3 * 4096 - 300;
  for (const int head_dim : {64, 128, 256, 512}) {
    for (const DType cache : {DType::e4m3, DType::bf16}) {
      SCOPED_TRACE(concat(cache, " heads of ", head_dim));
      Case c{.heads = 2, .kv_heads = 1, .head_dim = head_dim, .cache = cache};
      c.batch_invariant = true;
      EXPECT_TRUE(is_invariant(c, first));
      c.sinks = {30.3F, 9.7F};  // one outweighs the keys
      EXPECT_TRUE(is_invariant(c, first));
    }
  }
  EXPECT_TRUE(is_invariant({.window = 200, .sinks = {2, -1}, .batch_invariant = true}, first));
}

TEST_P(Invariance, AGpuNeedsTheOption) { EXPECT_EQ(is_invariant({}), !on_gpu()); }

TEST_P(Invariance, ResultsAreRightAndPagesBehindAWindowUnread) {
  const std::vector<Request> requests = {{1, 1000}, {70, 8230}, {0, 40},
                                         {3, 3},    {5, 300},   {2, 12290}};
  for (const int window : {0, 7, 200}) {
    expect_reference({.requests = requests, .window = window, .batch_invariant = true});
  }
}

TEST_P(Invariance, FastMathIsRefused) {
  EXPECT_THAT(
      [&] {
        solve({.requests = {{1, 1}}, .math = Math::fast, .batch_invariant = true});
      },
      testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("batch_invariant needs exact")));
}

}  // namespace
}  // namespace octavo::attention::test
