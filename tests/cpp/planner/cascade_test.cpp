#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "planner/planned.h"

namespace octavo::attention {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Planned plan_sharing(const Requests& requests, const std::vector<std::int32_t>& common) {
  PlannerModel model = hopper();
  model.cascade_tokens = 512;
  return {model, requests, {}, OneThread(), {common}};
}

using Span = std::array<int, 4>;  ///< first token, tokens, first key, end of keys

std::vector<Span> runs_of(const Planned& planned) {
  std::map<std::array<int, 2>, Span> runs;  // by first token and level
  for (const auto& queue : planned.queues) {
    for (const Piece& piece : queue) {
      if (!piece.level.is_run()) continue;
      const Span own = {piece.first_token, (piece.first_row + piece.rows) / planned.model.group,
                        piece.keys.begin, piece.keys.end};
      Span& run = runs.try_emplace({piece.first_token, piece.level.index()}, own).first->second;
      run = {run[0], std::max(run[1], own[1]), std::min(run[2], own[2]), std::max(run[3], own[3])};
    }
  }
  std::vector<Span> sorted;
  sorted.reserve(runs.size());
  for (const auto& [place, run] : runs) sorted.push_back(run);
  return sorted;
}

/// Checks that a row's pieces, by their first keys, read each of its keys once, from pages that it
/// has too, and that its own piece expects as many runs as there are.
void expect_row(const Planned& planned, const Sharing& sharing, int token,
                const std::map<int, Piece>& pieces) {
  const auto& offsets = planned.query_offsets;
  const auto request = std::ranges::upper_bound(offsets, token) - offsets.begin() - 1;
  const int position = planned.kv_lengths[request] - (offsets[request + 1] - token);
  int key = 0;
  std::set<int> runs;
  for (const auto& [begin, piece] : pieces) {
    ASSERT_EQ(begin, key);
    key = piece.keys.end;
    const auto owner = piece.page_ids - planned.table.data();
    for (auto seam = std::min(owner, request) + 1; seam <= std::max(owner, request); ++seam) {
      ASSERT_GE(sharing.common[seam], key);
    }
    if (!piece.level.is_run()) {
      ASSERT_EQ(piece.level.runs(), std::ssize(runs));
      continue;
    }
    ASSERT_LE(key, planned.kv_lengths[request] - (offsets[request + 1] - offsets[request]));
    ASSERT_LT(token, planned.model.cascade_tokens);
    runs.insert(piece.level.index());
    ASSERT_EQ(piece.level.index(), std::ssize(runs));
    ASSERT_LE(piece.level.index(), Level::most);
  }
  EXPECT_GT(key, position);
  EXPECT_FALSE(pieces.rbegin()->second.level.is_run());
}

TEST(Cascades, EveryRowReadsEachKeyOnceFromItsOwnPages) {
  std::mt19937 random(2);
  const auto pick = [&](std::initializer_list<int> choices) {
    return choices.begin()[random() % choices.size()];
  };
  int deepest = 0;
  for (int trial = 0; trial < 400; ++trial) {
    SCOPED_TRACE(trial);
    PlannerModel model = hopper(2 * pick({1, 4, 7}), 2, pick({2, 132}));
    model.cascade_tokens = pick({5, 100, 4000});
    Requests requests(pick({1, 2, 9, 70}));
    Sharing sharing{.is_forced = pick({0, 1}) == 1};
    for (auto& request : requests) {
      request = {pick({0, 1, 1, 1, 1, 1, 1, 1, 1, 5, 40}), pick({40, 9000, 30000, 30000, 30001})};
      sharing.common.push_back(pick({0, 7, 300, 2000, 8000, 8000, 20000, 20000, 20000, 1 << 30}));
    }
    const Planned planned = trial % 2 == 0 ? Planned(model, requests, {}, OneThread(), sharing)
                                           : Planned(model, requests, {}, Backwards(), sharing);
    std::vector<std::map<int, Piece>> rows(planned.query_offsets.back() * std::size_t(model.group));
    for (const auto& queue : planned.queues) {
      for (const Piece& piece : queue) {
        deepest = std::max(deepest, piece.level.index());
        const int first = piece.first_token * model.group + piece.first_row;
        for (int row = first; row < first + piece.rows && piece.first_head == 0; ++row) {
          ASSERT_TRUE(rows.at(row).emplace(piece.keys.begin, piece).second);
        }
      }
    }
    for (int row = 0; row < std::ssize(rows); ++row) {
      ASSERT_FALSE(rows[row].empty());
      ASSERT_NO_FATAL_FAILURE(expect_row(planned, sharing, row / model.group, rows[row]));
    }
  }
  EXPECT_EQ(deepest, Level::most);
}

TEST(Cascades, FindSeveralGroupsAndThoseInsideThem) {
  std::vector<std::int32_t> common(160, 12000);
  common[40] = 4000;
  common[80] = 0;
  const Planned planned = plan_sharing(Requests(160, {1, 12500}), common);
  EXPECT_THAT(runs_of(planned), ElementsAre(Span{0, 80, 0, 4000}, Span{0, 40, 4000, 12000},
                                            Span{40, 40, 4000, 12000}, Span{80, 80, 0, 12000}));
}

TEST(Cascades, AShortPrefixOfAllDoesNotHideALongOneOfSome) {
  std::vector<std::int32_t> common(64, 20000);
  common.back() = 48;
  EXPECT_THAT(runs_of(plan_sharing(Requests(64, {1, 20100}), common)),
              ElementsAre(Span{0, 63, 0, 20000}));
}

TEST(Cascades, AFewRequestsShareALongPrefix) {
  EXPECT_THAT(runs_of(plan_sharing(Requests(8, {1, 40100}), std::vector(8, 40000))),
              ElementsAre(Span{0, 8, 0, 40000}));
}

TEST(Cascades, ShareNothingThatDoesNotPay) {
  EXPECT_THAT(runs_of(plan_sharing(Requests(8, {1, 1280}), std::vector(8, 1024))), IsEmpty());
  EXPECT_THAT(runs_of(plan_sharing(Requests(4, {128, 9000}), std::vector(4, 8000))), IsEmpty());
}

}  // namespace
}  // namespace octavo::attention
