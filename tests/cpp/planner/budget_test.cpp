#include "attention/cuda/sm80/budget.h"

#include <gtest/gtest.h>

namespace octavo::attention::cuda::sm80 {
namespace {

// Head size 128 in FP8.
constexpr Footprint narrow = {
    .ring_offset = 4224, .stage_bytes = 16 << 10, .most_stages = 4, .overlay_bytes = 35072};
constexpr Footprint wide = {.ring_offset = 33280, .stage_bytes = 16 << 10, .most_stages = 3};

TEST(Budget, LargeMultiprocessorsKeepEveryStage) {
  for (const std::size_t bytes : {164 << 10, 228 << 10}) {
    const Budget budget = choose_budget(narrow, wide, bytes);
    EXPECT_EQ(budget.blocks, 2);
    EXPECT_EQ(budget.narrow_stages, 4);
    EXPECT_EQ(budget.wide_stages, 3);
    EXPECT_EQ(budget.shared_bytes, 82432);
  }
}

TEST(Budget, SmallMultiprocessorsGiveUpStagesForASecondBlock) {
  const Budget budget = choose_budget(narrow, wide, 100 << 10);
  EXPECT_EQ(budget.blocks, 2);
  EXPECT_EQ(budget.narrow_stages, 2);
  EXPECT_EQ(budget.wide_stages, 1);
  EXPECT_EQ(budget.shared_bytes, 49664);
}

TEST(Budget, CountsTheDriversKibibyteForEachBlock) {
  Footprint large = {.ring_offset = 33 << 10, .stage_bytes = 16 << 10, .most_stages = 3};
  EXPECT_EQ(choose_budget(narrow, large, 100 << 10).blocks, 2);
  large.ring_offset += 128;
  const Budget alone = choose_budget(narrow, large, 100 << 10);
  EXPECT_EQ(alone.blocks, 1);
  EXPECT_EQ(alone.narrow_stages, 4);
  EXPECT_EQ(alone.wide_stages, 3);
}

TEST(Budget, LeavesRoomForResultsThatOutgrowTheRing) {
  const Footprint tiny = {.ring_offset = 0, .stage_bytes = 128, .most_stages = 3};
  EXPECT_EQ(choose_budget(narrow, tiny, 100 << 10).shared_bytes, 4224 + 35072);
}

TEST(Budget, ShortRingsAreCostedAsSlower) {
  EXPECT_EQ(narrow_speed(64 << 10).rate, h100.mma_narrow.rate);
  EXPECT_LT(narrow_speed(32 << 10).rate, h100.mma_narrow.rate);
}

TEST(Budget, RepeatedScoresAreCosted) {
  EXPECT_EQ(wide_speed(1).rate, h100.mma_wide.rate);
  EXPECT_FLOAT_EQ(wide_speed(2).rate * 1.5F, h100.mma_wide.rate);
}

}  // namespace
}  // namespace octavo::attention::cuda::sm80
