#include <gtest/gtest.h>

#include <array>
#include <limits>

#include "engine/page_pool.h"
#include "engine/prefix_cache.h"
#include "octavo/error.h"

namespace octavo::engine {
namespace {

TEST(PagePool, ReusesFreedPagesBeforeUntouchedOnes) {
  PagePool pool({.pages = std::numeric_limits<int>::max()});  // which only a lazy pool can afford
  const PageId first = pool.allocate();
  const PageId second = pool.allocate();
  pool.release(first);
  pool.release(second);
  EXPECT_EQ(pool.allocate(), second);
  EXPECT_EQ(pool.allocate(), first);
  EXPECT_EQ(pool.allocate(), 2);
}

TEST(PagePool, EvictsOnlyWhenNothingIsFreeAndTheLeastRecentlyUsedFirst) {
  PagePool pool({.pages = 4});
  for (int i = 0; i < 3; ++i) pool.keep(pool.allocate());
  for (const PageId page : {2, 0, 1}) pool.release(page);
  pool.hold(0);
  pool.release(0);
  EXPECT_EQ(pool.num_cached(), 3);
  for (const PageId page : {3, 2, 1, 0}) EXPECT_EQ(pool.allocate(), page);
  EXPECT_THROW(pool.allocate(), Error);

  pool.release(2);
  EXPECT_EQ(pool.num_cached(), 0) << "an evicted page is no longer worth keeping";
}

TEST(PagePool, TouchesNoNewPageWhileMoreThanTheSpareOnesAreCached) {
  PagePool pool({.pages = 100, .spare = 2});
  for (int i = 0; i < 10; ++i) {
    const PageId page = pool.allocate();
    EXPECT_EQ(page, i % 3);
    pool.keep(page);
    pool.release(page);
  }
  for (int i = 0; i < 100; ++i) pool.allocate();
  EXPECT_EQ(pool.num_held(), 100) << "requests can still have the whole pool";
}

TEST(PagePool, ASharedPageIsHeldUntilItsLastRelease) {
  PagePool pool({.pages = 1});
  const PageId page = pool.allocate();
  pool.hold(page);
  pool.release(page);
  EXPECT_EQ(pool.num_held(), 1);
  pool.release(page);
  EXPECT_EQ(pool.num_free(), 1);
}

TEST(PrefixCache, TellsKeysApartWhenAllHashesCollide) {
  PrefixCache cache([](const PageKey&) { return 7; });
  const std::array<std::int32_t, 2> tokens = {1, 2};
  const std::array<std::int32_t, 2> others = {1, 3};
  const std::array<PageKey, 4> keys = {{{.tokens = tokens},
                                        {.tokens = others},
                                        {.parent = 0, .tokens = tokens},
                                        {.tokens = tokens, .salt = "tenant"}}};
  for (PageId page = 0; page < 4; ++page) {
    EXPECT_EQ(cache.find(keys[page]), std::nullopt);
    cache.insert(keys[page], page);
  }
  cache.forget(1);
  cache.forget(1);
  cache.forget(99);
  EXPECT_EQ(cache.find(keys[1]), std::nullopt);
  for (const PageId page : {0, 2, 3}) EXPECT_EQ(cache.find(keys[page]), page);
}

}  // namespace
}  // namespace octavo::engine
