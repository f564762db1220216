// Which keys each row sees. Random data can hide a wrong mask, so these count the keys exactly.

#include "attention/conformance.h"
#include "core/check.h"

namespace octavo::attention::test {
namespace {

OCTAVO_CONFORMANCE_SUITE(Masks);

/// Both sides of every page edge, key step and tile edge.
constexpr std::array edges = {1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129};

/// For each length: a decode, both narrow tiles of a group of two, and a whole prompt.
std::vector<Request> requests_at_edges() {
  std::vector<Request> requests = {{1, 256}, {1, 257}, {9, 257}};
  for (const int keys : edges) {
    for (const int queries : {1, 4, 8, keys}) requests.push_back({queries, keys});
  }
  return requests;
}

TEST_P(Masks, CausalAlignsBottomRight) {
  for (const int head_dim : {64, 128, 256, 512}) {
    SCOPED_TRACE(concat("head size ", head_dim));
    expect_counts(
        {.requests = requests_at_edges(), .heads = 2, .kv_heads = 1, .head_dim = head_dim});
  }
}

TEST_P(Masks, WindowHoldsExactlyItsKeys) {
  for (const int window : edges) {
    SCOPED_TRACE(concat("window ", window));
    expect_counts({.requests = requests_at_edges(), .heads = 2, .kv_heads = 1, .window = window});
  }
}

TEST_P(Masks, WindowOverSplitKeys) {
  for (const Route& route : routes) {
    for (const int window : {100, 1983, 2048, 1 << 30}) {
      SCOPED_TRACE(concat(route.name, ", window ", window));
      expect_counts(route.shape({.heads = 2, .kv_heads = 1, .window = window}));
    }
  }
}

TEST_P(Masks, SlotsBehindTheWindowAreNotRead) {
  for (const DType cache : cache_formats) {
    SCOPED_TRACE(cache);
    expect_reference({.requests = {{1, 300}, {7, 101}, {70, 333}, {1, 2000}, {5, 20}},
                      .cache = cache,
                      .window = 37});
  }
}

TEST_P(Masks, NonCausalSeesEveryKey) {
  expect_counts({.requests = requests_at_edges(), .heads = 2, .kv_heads = 1, .causal = false});
  expect_reference_on_every_route({.causal = false});
}

TEST_P(Masks, NonCausalWindowLimitsThePastOnly) {
  expect_counts(
      {.requests = requests_at_edges(), .heads = 2, .kv_heads = 1, .causal = false, .window = 17});
}

TEST_P(Masks, RowsThatSeeNoKeyAreZero) {
  for (const bool causal : {true, false}) {
    SCOPED_TRACE(causal ? "causal" : "not causal");
    const Case c{.requests = {{1, 0}, {0, 40}, {40, 7}, {0, 0}, {200, 0}, {5, 2}, {300, 20}},
                 .causal = causal};
    expect_counts(c);
    expect_reference(c);
  }
}

TEST_P(Masks, EmptyBatchWritesNothing) {
  expect_counts({});
  expect_counts({.padding_rows = 3});
  expect_counts({.requests = {{0, 40}}, .padding_rows = 3});
}

// In a long tile that is split, the first rows see nothing of the last splits, and with a window
// the last rows see nothing of the first. Rows before the first key see nothing of any.
TEST_P(Masks, MergesEmptyStates) {
  expect_counts({.requests = {{128, 2050}}, .heads = 1, .kv_heads = 1});
  expect_counts({.requests = {{128, 2050}}, .heads = 1, .kv_heads = 1, .window = 3});
  expect_counts({.requests = {{128, 2050}}, .heads = 1, .kv_heads = 1, .window = 1500});
  expect_counts({.requests = {{700, 650}}, .heads = 1, .kv_heads = 1});
}

}  // namespace
}  // namespace octavo::attention::test
