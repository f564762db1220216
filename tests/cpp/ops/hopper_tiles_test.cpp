// How Hopper's GEMMs share out their work, which needs no GPU.

#include <gtest/gtest.h>

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "ops/cuda/route.h"
#include "ops/cuda/sm90/streamed_gemm.h"
#include "ops/cuda/sm90/tiled_gemm.h"

namespace octavo::ops::cuda::sm90 {
namespace {

Gemm gemm(int tokens, int outputs, int depth) {
  return {.x = {TensorView::dense(nullptr, DType::e4m3, {}, {tokens, depth})},
          .weights = {.outputs = outputs}};
}

void expect_each_step_once(const Gemm& gemm, int groups, int multiprocessors) {
  const auto shares = Streamed::shares(gemm, gemm.weights.outputs, multiprocessors, 4);
  ASSERT_LE(shares.blocks, multiprocessors);
  ASSERT_TRUE(shares.splits.value() == 1 || shares.count <= multiprocessors) << "room for partials";
  std::map<std::pair<int, int>, int> steps_done;
  for (int index = 0; index < shares.count; ++index) {
    const Shares::Share share = shares[index];
    ASSERT_TRUE(share.group < groups && share.row < gemm.weights.outputs &&
                share.row % Streamed::tile_rows == 0);
    ASSERT_EQ(std::exchange(steps_done[{share.group, share.row}], share.end), share.begin);
    ASSERT_LT(share.begin, share.end);
  }
  ASSERT_EQ(std::ssize(steps_done), groups * ceil_div(gemm.weights.outputs, Streamed::tile_rows));
  for (const auto& tile : steps_done)
    ASSERT_EQ(tile.second, ceil_div(gemm.x.width(), Streamed::step_bytes));
}

TEST(Shares, TakeEveryStepOfEveryTileOnce) {
  const RowGroup any{};
  for (const int multiprocessors : {16, 114, 132}) {
    for (const int rows : {8, 136, 4096, 6144, 28672, 128256}) {
      for (const int depth : {16, 272, 4096}) {
        expect_each_step_once(gemm(1, rows, depth), 1, multiprocessors);
        Gemm several = gemm(130, rows, depth);
        expect_each_step_once(several, 3, multiprocessors);
        several.groups = {.list = &any, .max_count = 7, .max_rows = 16};
        expect_each_step_once(several, 7, multiprocessors);
      }
    }
  }
}

TEST(Grouping, HasRoomForAnyRoutingAndGrowsWithTheTokens) {
  for (const auto& [experts, top_k] : {std::pair{2, 2}, {8, 2}, {40, 8}, {128, 8}, {512, 1}}) {
    std::int64_t rows_before = 0;
    for (int tokens = 1; tokens < 20000; tokens += 1 + tokens / 7) {
      const auto grouping = Grouping::of(tokens, top_k, experts);
      ASSERT_LE(std::exchange(rows_before, grouping.rows), grouping.rows);
      for (const int favoured : {top_k, std::max(top_k, experts / 3), experts}) {
        std::vector<int> counts(experts);
        for (int choice = 0; choice < tokens * top_k; ++choice) ++counts[choice % favoured];
        int rows = 0;
        int groups = 0;
        for (const int count : counts) {
          rows += round_up(count, grouping.alignment);
          groups += ceil_div(count, grouping.height);
        }
        ASSERT_LE(rows, grouping.rows);
        ASSERT_LE(groups, grouping.max_groups);
      }
    }
  }
}

TEST(Tiles, CoverTheOutputOnce) {
  for (const int tokens : {1, 257, 4096, 8400, 33000}) {
    for (const int width : {16, 400, 14336}) {
      const auto tiles = Tiles::of(gemm(tokens, width, 4096), 132);
      std::set<std::pair<int, int>> corners;
      for (int index = 0; index < tiles.count(); ++index) {
        const auto [top, column, height] = tiles[index];
        ASSERT_TRUE(top + height <= round_up(tokens, Tiles::size) && top % height == 0);
        ASSERT_TRUE(column < width && column % Tiles::size == 0);
        for (int token = top; token < top + height; token += Tiles::size / 2) {
          ASSERT_TRUE(corners.emplace(token, column).second);
        }
      }
      EXPECT_EQ(std::ssize(corners),
                2 * ceil_div(tokens, Tiles::size) * ceil_div(width, Tiles::size));
    }
  }
}

TEST(Tiles, CountIdlePairsAndPartTilesAsWaste) {
  const auto filling = [](int tokens, int width) {
    return Tiles::of(gemm(tokens, width, 64), 8).filling();
  };
  EXPECT_EQ(filling(512, 512), 1);
  EXPECT_EQ(filling(256, 1792), 7.0 / 8);
  EXPECT_EQ(filling(256, 1280), 5.0 / 6) << "a last wave of half tiles";
  EXPECT_EQ(filling(128, 1024), 0.5);
}

}  // namespace
}  // namespace octavo::ops::cuda::sm90
