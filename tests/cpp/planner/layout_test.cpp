#include "attention/cuda/layout.h"

#include <gtest/gtest.h>

#include <array>
#include <set>

namespace octavo::attention::cuda {
namespace {

template <class Layout>
class Layouts : public testing::Test {};

using Tiles = testing::Types<TileLayout<16, 64>, TileLayout<128, 128>, TileLayout<64, 256>,
                             TileLayout<16, 512>, TileLayout<32, 1024>>;
TYPED_TEST_SUITE(Layouts, Tiles);

TYPED_TEST(Layouts, UnitsFillTheTileExactly) {
  std::set<int> offsets;
  for (int row = 0; row < TypeParam::rows; ++row) {
    for (int unit = 0; unit < TypeParam::units; ++unit)
      offsets.insert(TypeParam::offset(row, unit));
  }
  EXPECT_EQ(offsets.size() * unit_bytes, TypeParam::bytes);
  EXPECT_EQ(*offsets.rbegin() + unit_bytes, TypeParam::bytes);
}

TYPED_TEST(Layouts, AMatrixLoadTouchesEachBankOnce) {
  for (int unit = 0; unit < TypeParam::units; ++unit) {
    std::set<int> banks;
    for (int row = 0; row < 8; ++row) {
      banks.insert(TypeParam::offset(row, unit) % 128);
      EXPECT_EQ(TypeParam::offset(row + 8, unit),
                TypeParam::offset(row, unit) + 8 * TypeParam::pitch);
    }
    EXPECT_EQ(banks.size(), 8);
  }
}

TYPED_TEST(Layouts, FixedRowsMayBeAddedApart) {
  for (int row = 0; row < 16; ++row) {
    for (int fixed = 0; fixed <= row; ++fixed) {
      EXPECT_EQ(TypeParam::offset_below(fixed, row - fixed, 3), TypeParam::offset(row, 3));
    }
  }
}

template <int Rows, int RowBytes, int Slices>
void expect_slices_end_to_end() {
  using Whole = TileLayout<Rows, RowBytes>;
  using Slice = TileLayout<Rows, RowBytes / Slices>;
  for (int row = 0; row < Rows; ++row) {
    for (int unit = 0; unit < Whole::units; ++unit) {
      ASSERT_EQ(Whole::offset(row, unit),
                unit / Slice::units * Slice::bytes + Slice::offset(row, unit % Slice::units));
    }
  }
}

TEST(Slices, OfATileAreTilesLaidEndToEnd) {
  expect_slices_end_to_end<16, 512, 2>();
  expect_slices_end_to_end<16, 1024, 2>();
  expect_slices_end_to_end<16, 1024, 4>();
}

template <int Slices>
void expect_each_place_once() {
  std::set<int> places;
  for (int warp = 0; warp < 4; ++warp) {
    const WarpPlace<Slices> place(warp);
    EXPECT_LT(place.slice, Slices);
    places.insert(place.crew * Slices + place.slice);
  }
  EXPECT_EQ(places, (std::set{0, 1, 2, 3}));
}

TEST(Slices, EveryCrewHasAWarpForEach) {
  expect_each_place_once<1>();
  expect_each_place_once<2>();
  expect_each_place_once<4>();
}

TEST(Fragments, MaskBitsNameTheColumnsBeforeAnEnd) {
  for (int end = -20; end < 300; ++end) {
    for (int i = 0; i < 32; ++i) {
      ASSERT_EQ(columns_before<2>(end) >> i & 1, accumulator_column(0, i) < end);
      ASSERT_EQ(columns_before<1>(end) >> i & 1, 8 * i < end);
    }
  }
}

TEST(Fragments, FourLanesHoldEachChannelOnce) {
  for (const bool fp8 : {false, true}) {
    std::set<int> channels;
    for (int i = 0; i < 16; ++i) {
      channels.insert(value_channel(fp8, i / 2 % 2, accumulator_column(i / 4, i % 2)));
    }
    EXPECT_EQ(channels.size(), 16);
    EXPECT_EQ(*channels.rbegin(), 15);
  }
}

TEST(Fragments, ALaneDeliversFourConsecutiveChannels) {
  for (int lane = 0; lane < 32; ++lane) {
    const auto held = [](bool fp8, int holder, int i) {
      return value_channel(fp8, i / 2, accumulator_column(holder, i % 2));
    };
    const auto four_from = [](int first) {
      return std::array{first, first + 1, first + 2, first + 3};
    };
    const std::array own = {held(true, lane, 0), held(true, lane, 2), held(true, lane, 1),
                            held(true, lane, 3)};
    EXPECT_EQ(own, four_from(first_delivered_channel(true, lane)));

    // An even lane ends up with both lanes' first pairs, and an odd lane with their second.
    const int pair = lane % 2 * 2;
    const std::array traded = {held(false, lane & ~1, pair), held(false, lane & ~1, pair + 1),
                               held(false, lane | 1, pair), held(false, lane | 1, pair + 1)};
    EXPECT_EQ(traded, four_from(first_delivered_channel(false, lane)));
  }
}

}  // namespace
}  // namespace octavo::attention::cuda
