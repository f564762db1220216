// Where the packed GEMM's weights lie, which needs no GPU.

#include <gtest/gtest.h>

#include <set>

#include "ops/cuda/packed/layout.h"

namespace octavo::ops::cuda::packed {
namespace {

TEST(PackedLayout, GivesEachRowAPlaceOfItsOwn) {
  for (const int rows : {1, 31, 32, 75, 2880}) {
    const Layout layout = Layout::of(Codec::int4, false, rows, 64, 6);
    ASSERT_LT(2 * layout.half, rows + 32);
    for (int row = 0; row < rows; ++row) {
      const Place place = layout.place_of(row);
      ASSERT_LT(place.strip, layout.strips());
      ASSERT_EQ(layout.row_at(place), row);
    }
  }
}

TEST(PackedLayout, FillsATileWithItsLanesWords) {
  for (const Codec codec : {Codec::wide, Codec::e4m3, Codec::int4}) {
    std::set<int> offsets;
    for (int i = 0; i < 64 * bits_of(codec) / 2; ++i)
      offsets.insert(word_offset(codec, i % 2, i / 2 % 32, i / 64));
    EXPECT_EQ(4 * std::ssize(offsets), tile_bytes(codec));
    EXPECT_EQ(*offsets.rbegin(), tile_bytes(codec) - 4);
  }
}

TEST(PackedLayout, FillsHalfAWordWithFourFp4Codes) {
  for (const DType math : {DType::bf16, DType::f16}) {
    int bits = 0;
    for (int index = 0; index < 4; ++index) {
      const E2m1Shifts shifts = e2m1_shifts(math, index);
      bits += (1 << (15 - shifts.sign)) + (4 << (e2m1_bit(math) - shifts.high)) +
              (3 << (e2m1_bit(math) - shifts.low));
    }
    EXPECT_EQ(bits, 0xffff);
  }
}

}  // namespace
}  // namespace octavo::ops::cuda::packed
