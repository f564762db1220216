// How Hopper's products share out their work, which needs no GPU.

#include <gtest/gtest.h>

#include <set>
#include <utility>

#include "ops/cuda/sm90/streamed_product.h"
#include "ops/cuda/sm90/tiled_product.h"

namespace octavo::ops::cuda::sm90 {
namespace {

TensorView codes(int rows, int columns) {
  return TensorView::dense(nullptr, DType::e4m3, {}, {rows, columns});
}

TEST(Shares, TakeEveryStepOfEveryTileOnce) {
  for (const int multiprocessors : {16, 114, 132}) {
    for (const int rows : {8, 136, 4096, 6144, 28672, 128256}) {
      for (const int depth : {16, 272, 4096}) {
        const auto shares = Shares::of(codes(rows, depth), multiprocessors, 4);
        ASSERT_LE(shares.blocks, multiprocessors);
        ASSERT_TRUE(shares.splits == 1 || shares.count <= multiprocessors) << "room for partials";
        int row = 0;
        int step = 0;
        for (int index = 0; index < shares.count; ++index) {
          const Shares::Share share = shares[index];
          ASSERT_EQ(std::pair(share.row, share.begin), std::pair(row, step));
          ASSERT_LT(share.begin, share.end);
          step = share.end % ceil_div(depth, Shares::step_bytes);
          row += step == 0 ? Shares::tile_rows : 0;
        }
        ASSERT_EQ(row, round_up(rows, Shares::tile_rows));
      }
    }
  }
}

TEST(Tiles, CoverTheOutputOnce) {
  for (const int tokens : {1, 257, 4096, 8400, 33000}) {
    for (const int width : {16, 400, 14336}) {
      const auto tiles = Tiles::of(codes(tokens, 4096), codes(width, 4096), 132);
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
    return Tiles::of(codes(tokens, 64), codes(width, 64), 8).filling();
  };
  EXPECT_EQ(filling(512, 512), 1);
  EXPECT_EQ(filling(256, 1792), 7.0 / 8);
  EXPECT_EQ(filling(256, 1280), 5.0 / 6) << "a last wave of half tiles";
  EXPECT_EQ(filling(128, 1024), 0.5);
}

}  // namespace
}  // namespace octavo::ops::cuda::sm90
