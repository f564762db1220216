#include <gtest/gtest.h>

#include <bit>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "planner/planned.h"

namespace octavo::attention {
namespace {

/// Checks that one tile's splits join up, in the order of their partials, to all that it may see.
void expect_whole(const Planned& planned, const std::map<int, Piece>& splits, int kv_length) {
  const Piece& first = splits.begin()->second;
  const auto seen_by = [&](int row) {
    return planned.mask.visible(first.first_position + row / planned.model.group, kv_length);
  };
  int key = seen_by(first.first_row).begin;
  int index = 0;
  for (const auto& [begin, piece] : splits) {
    ASSERT_EQ(begin, key);
    ASSERT_EQ(piece.splits, std::ssize(splits));
    ASSERT_EQ(piece.first_partial, first.partial);
    ASSERT_EQ(piece.partial, first.partial + index++);
    key = piece.keys.end;
  }
  EXPECT_EQ(key, std::max(first.keys.begin, seen_by(first.first_row + first.rows - 1).end));
}

void expect_valid(const Planned& planned) {
  const PlannerModel& model = planned.model;
  std::map<std::tuple<int, int, int>, std::map<int, Piece>> tiles;  // by token, head and row
  std::set<std::pair<bool, int>> partials;
  for (std::size_t queue = 0; queue < planned.queues.size(); ++queue) {
    const bool wide = planned.is_wide(queue);
    for (const Piece& piece : planned.queues[queue]) {
      ASSERT_GT(piece.rows, 0);
      ASSERT_LE(piece.rows,
                wide ? model.wide.rows : std::max(model.narrow.rows, model.medium_rows));
      ASSERT_TRUE(wide || std::has_single_bit(static_cast<unsigned>(piece.depth)));
      auto& tile = tiles[{piece.first_token, piece.first_head, piece.first_row}];
      ASSERT_TRUE(tile.emplace(piece.keys.begin, piece).second);
      if (piece.splits == 1) continue;
      ASSERT_TRUE(model.allow_splits);
      ASSERT_LT(piece.partial, max_partials(model.teams * (wide ? 1 : model.narrow_queues)));
      ASSERT_TRUE(partials.emplace(wide, piece.partial).second);
    }
  }

  for (std::size_t request = 0; request < planned.kv_lengths.size(); ++request) {
    const int token = planned.query_offsets[request];
    const int rows = (planned.query_offsets[request + 1] - token) * model.group;
    for (int head = 0; head < model.kv_heads; head += model.team_size) {
      int row = 0;
      while (row < rows) {
        const auto& splits = tiles.at({token, head, row});
        expect_whole(planned, splits, planned.kv_lengths[request]);
        const int height = splits.begin()->second.rows;
        tiles.erase({token, head, row});
        row += height;
      }
      ASSERT_EQ(row, rows);
    }
  }
  EXPECT_TRUE(tiles.empty());
}

TEST(Planner, CoversEveryRowAndKeyOnceWithinItsBounds) {
  std::mt19937 random(1);
  const auto pick = [&](std::initializer_list<int> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const auto up_to = [&](std::initializer_list<int> limits) {
    return static_cast<int>(random() % (pick(limits) + 1));
  };
  for (int trial = 0; trial < 1000; ++trial) {
    const int kv_heads = pick({1, 2, 3, 8, 20, 160});
    PlannerModel model = hopper(kv_heads * pick({1, 4, 7, 71}), kv_heads, pick({1, 28, 132, 216}));
    model.narrow_queues = pick({1, 3});
    model.narrow.key_step = pick({16, 32, 64});
    model.wide.rows = pick({32, 64, 128});
    model.medium_rows = pick({0, 32});
    const Mask mask = {.causal = pick({0, 1, 1}) == 1, .window = pick({0, 0, 1, 700})};
    model.allow_splits = pick({0, 1, 1}) == 1;
    Requests requests(up_to({2, 8, 60}));
    for (auto& request : requests) request = {up_to({1, 1, 4, 200}), up_to({3, 600, 100000})};
    SCOPED_TRACE(trial);
    const Planned planned = trial % 2 == 0 ? Planned(model, requests, mask)
                                           : Planned(model, requests, mask, Backwards());
    ASSERT_NO_FATAL_FAILURE(expect_valid(planned));
  }
}

TEST(Planner, BatchInvarianceCutsOnlyDecodesAndOnlyIntoSegments) {
  const Planned planned(hopper().batch_invariant(), {{1, 30000}, {300, 9000}, {2, 4096}, {4, 4097}},
                        {.window = 20000});
  std::map<int, std::map<int, Piece>> splits;  // by first partial, and by first key
  for (std::size_t queue = 0; queue < planned.queues.size(); ++queue) {
    for (const Piece& piece : planned.queues[queue]) {
      EXPECT_TRUE(planned.is_wide(queue));
      EXPECT_EQ(piece.keys.begin % planned.model.wide.key_step, 0);
      EXPECT_EQ(piece.splits, piece.first_token == 0 ? 6 : piece.first_token == 303 ? 2 : 1);
      if (piece.splits > 1) splits[piece.first_partial].emplace(piece.keys.begin, piece);
    }
  }
  ASSERT_EQ(std::ssize(splits), 2 * planned.model.rounds());
  int partial = 0;
  for (const auto& [first, pieces] : splits) {
    EXPECT_GE(first, partial);
    partial = first;
    int key = pieces.begin()->first;
    EXPECT_TRUE(key == 0 || key == 9984);
    for (const auto& [begin, piece] : pieces) {
      EXPECT_EQ(begin, key);
      EXPECT_EQ(piece.partial, partial++);
      key = piece.keys.end;
      EXPECT_TRUE(key % segment_keys == 0 || key == 30000 || key == 4097);
    }
  }
}

TEST(Planner, SegmentsStayTogetherWherePartialsWouldRunOut) {
  const Planned planned(hopper().batch_invariant(), Requests(70, {1, 30000}));
  ASSERT_NO_FATAL_FAILURE(expect_valid(planned));
}

TEST(Planner, PlansNothingOfAMalformedBatch) {
  for (const Requests& requests : {Requests{{1, 90}, {1, -1}}, Requests{{900, 900}, {-899, 5}}}) {
    EXPECT_EQ(Planned(hopper(), requests).busy_teams(), 0);
  }
}

TEST(Planner, FewTilesGetQueuesOfTheirOwn) {
  const Planned planned(hopper(), {{1, 3500}, {1, 700}, {1, 2100}});
  EXPECT_GT(planned.busy_teams(), 6);
  for (const auto& queue : planned.queues) EXPECT_LE(queue.size(), 1);
}

TEST(Planner, LongDecodesLeaveAFewQueuesIdleRatherThanStartTwice) {
  for (const Requests& requests : {Requests(8, {1, 32768}), Requests(46, {1, 4096})}) {
    const Planned planned(hopper(), requests);
    expect_valid(planned);
    for (const auto& queue : planned.queues) EXPECT_LE(queue.size(), 1);
  }
  const auto has_two = [](const auto& queue) { return queue.size() > 1; };
  EXPECT_TRUE(std::ranges::any_of(Planned(hopper(), Requests(35, {1, 4096})).queues, has_two));
}

TEST(Planner, ALongChunkBesideDecodesLeavesNoTeamIdle) {
  Requests requests(8, {1, 8192});
  requests.push_back({64, 65536});
  const Planned planned(hopper(32, 32), requests);
  expect_valid(planned);
  EXPECT_EQ(planned.busy_teams(), planned.model.teams);
}

int most_splits(const Planned& planned) {
  int most = 0;
  for (const auto& queue : planned.queues) {
    for (const Piece& piece : queue) most = std::max<int>(most, piece.splits);
  }
  return most;
}

TEST(Planner, ShortDecodesThatFillMemoryStayWholeAndSpreadOverTheTeams) {
  for (const Requests& requests :
       {Requests(6, {1, 250}), Requests(16, {1, 300}), Requests(30, {1, 1000})}) {
    const Planned planned(hopper(), requests);
    expect_valid(planned);
    EXPECT_EQ(most_splits(planned), 1);
    const int tiles = static_cast<int>(requests.size()) * planned.model.rounds();
    EXPECT_EQ(planned.busy_teams(), std::min(tiles, planned.model.teams));
  }
}

TEST(Planner, DecodesAreSplitWhereWholeOnesWouldLeaveMemoryIdle) {
  Requests with_a_straggler(15, {1, 300});
  with_a_straggler.push_back({1, 1500});
  EXPECT_GT(most_splits(Planned(hopper(), with_a_straggler)), 1);
  EXPECT_GT(most_splits(Planned(hopper(), Requests(4, {1, 1000}))), 1);
  EXPECT_EQ(most_splits(Planned(hopper(), Requests(12, {1, 1000}))), 1);
  EXPECT_GT(most_splits(Planned(hopper(), Requests(12, {4, 1000}))), 1);  // its steps are slower
}

TEST(Planner, ATileOfFewRowsIsSplitFurtherThanAFullOne) {
  const auto splits = [](int tokens) {
    const Planned planned(hopper(), Requests{{tokens, 4096}});
    return planned.queues[planned.model.narrow_queues * planned.model.teams].at(0).splits;
  };
  const int full = hopper().wide.rows / hopper().group;
  EXPECT_GE(splits(full / 4), 3 * splits(full));
}

TEST(Planner, TilesOfFewRowsStayWholeIfTheyKeepEveryTeamBusy) {
  PlannerModel model = hopper();
  model.wide.partial = h100.wgmma_wide.partial;
  const Planned planned(model, Requests(64, {6, 4096}));
  EXPECT_EQ(most_splits(planned), 1);
}

TEST(Planner, DraftsTakeMediumTilesUnlessTheBatchHasWideOnes) {
  PlannerModel model = hopper();
  model.medium_rows = 32;
  const auto most_narrow_rows = [&](const Requests& requests) {
    const Planned planned(model, requests);
    expect_valid(planned);
    int most = 0;
    for (int queue = 0; queue < model.narrow_queues * model.teams; ++queue) {
      for (const Piece& piece : planned.queues[queue]) most = std::max(most, piece.rows);
    }
    return most;
  };
  EXPECT_EQ(most_narrow_rows({{1, 900}, {8, 4000}, {5, 70}}), 32);
  EXPECT_EQ(most_narrow_rows({{1, 900}, {8, 4000}, {9, 70}}), 4);
  EXPECT_EQ(most_narrow_rows({{32 + 5, 4000}}), 0);
  model.allow_splits = false;
  EXPECT_EQ(most_narrow_rows({{1, 900}, {8, 4000}}), 4);
}

TEST(Planner, AShortPromptsTilesStayWhole) {
  const Planned planned(hopper(), {{820, 820}});
  for (const auto& queue : planned.queues) {
    for (const Piece& piece : queue) EXPECT_EQ(piece.splits, 1);
  }
  EXPECT_LT(planned.imbalance(99, 132), 1.5);
}

TEST(Planner, BalancesSkewedDecodes) {
  Requests requests(100, {1, 400});
  requests.push_back({1, 90000});
  const Planned planned(hopper(), requests);
  EXPECT_EQ(planned.busy_teams(), 33);
  EXPECT_LT(planned.imbalance(0, 99), 1.15);
}

TEST(Planner, BalancesACausalPrefill) {
  EXPECT_LT(Planned(hopper(), {{7000, 7000}}).imbalance(99, 132), 1.02);
}

TEST(Planner, RunsDecodesBesideChunks) {
  Requests requests(40, {1, 9000});
  requests.push_back({1500, 9000});
  const Planned planned(hopper(), requests);
  EXPECT_GT(planned.narrow_teams(), 5);
  EXPECT_LT(planned.narrow_teams(), 20);
  EXPECT_EQ(planned.busy_teams(), 33);
}

TEST(Planner, TeamsThatGoOnToChunksEndWithTheOthers) {
  PlannerModel model = hopper(8, 1);
  model.wide.partial = h100.wgmma_wide.partial;
  for (int decodes = 20; decodes <= 400; decodes += 5) {
    Requests requests(decodes, {1, 600});
    requests.push_back({500, 24000});
    const Planned planned(model, requests);
    ASSERT_NO_FATAL_FAILURE(expect_valid(planned));
    double chunks_end = 0;
    double decoders_end = 0;
    for (int team = 0; team < model.teams; ++team) {
      double delay = 0;
      for (int i = 0; i < model.narrow_queues; ++i) {
        delay = std::max(delay, planned.cost_of(i * model.teams + team));
      }
      double& end = delay > 0 ? decoders_end : chunks_end;
      end = std::max(end, delay + planned.cost_of(model.narrow_queues * model.teams + team));
    }
    const double expected = model.contention.wide_slowdown * chunks_end;
    EXPECT_LT(decoders_end, expected + model.wide.start) << decodes;
  }
}

TEST(Planner, DecodesThatTakeLongerFillMemoryAndThenTakeNoChunks) {
  for (const int chunk_tokens : {64, 700}) {
    Requests requests(70, {1, 15000});
    requests.push_back({chunk_tokens, 15000});
    const Planned planned(hopper(), requests);
    const PlannerModel& model = planned.model;
    const auto queues = static_cast<float>(planned.narrow_teams() * model.narrow_queues);
    EXPECT_GT(queues * model.memory_step / model.narrow.step, 1);
    for (int team = 0; team < model.teams; ++team) {
      const auto& wide = planned.queues[model.narrow_queues * model.teams + team];
      EXPECT_TRUE(planned.queues[team].empty() || wide.empty()) << "team " << team;
    }
  }
}

TEST(Planner, FewerReadersKeepMoreInFlight) {
  const auto depth = [](const Requests& requests) {
    const Planned planned(hopper(), requests);
    return planned.queues[planned.model.teams - 1].at(0).depth;
  };
  Requests requests(40, {1, 9000});
  const int alone = depth(requests);
  requests.push_back({1500, 9000});
  EXPECT_GE(alone, 1);
  EXPECT_GE(depth(requests), 2 * alone);
}

TEST(Planner, TeamsLeaveFewBlocksIdle) {
  for (int kv_heads = 1; kv_heads <= 160; ++kv_heads) {
    const int size = choose_team_size(kv_heads, 132);
    EXPECT_EQ(kv_heads % size, 0);
    EXPECT_LE(132 % size, 2);
  }
  EXPECT_EQ(choose_team_size(8, 132), 4);
}

TEST(Teams, TheStrideVisitsEachOnceAndSpreadsTheLastOnes) {
  for (int teams = 1; teams <= 264; ++teams) {
    std::set<int> seen;
    int late = 0;  // of the last half of the teams, in the first half of the grid
    for (int row = 0; row < teams; ++row) {
      const int team = row * choose_team_stride(teams) % teams;
      seen.insert(team);
      late += 2 * row < teams && 2 * team >= teams;
    }
    ASSERT_EQ(std::ssize(seen), teams);
    ASSERT_NEAR(late, teams / 4.0, 2 + teams / 20.0) << teams;
  }
}

}  // namespace
}  // namespace octavo::attention
