#include <gtest/gtest.h>

#include <array>
#include <limits>

#include "engine/frame_pool.h"
#include "engine/prefix_tree.h"
#include "octavo/error.h"

namespace octavo::engine {
namespace {

TEST(FramePool, ReusesFreedFramesBeforeUntouchedOnes) {
  FramePool pool({.frames = std::numeric_limits<int>::max()});  // which only a lazy pool can afford
  const FrameId first = pool.allocate();
  const FrameId second = pool.allocate();
  pool.release(first);
  pool.release(second);
  EXPECT_EQ(pool.allocate(), second);
  EXPECT_EQ(pool.allocate(), first);
  EXPECT_EQ(pool.allocate(), 2);
}

TEST(FramePool, EvictsOnlyWhenNothingIsFreeAndTheLeastRecentlyUsedFirst) {
  FramePool pool({.frames = 4});
  for (int i = 0; i < 3; ++i) pool.keep(pool.allocate(), Worth::high);
  for (const FrameId frame : {2, 0, 1}) pool.release(frame);
  pool.hold(0);
  pool.release(0);
  EXPECT_EQ(pool.num_cached(), 3);
  for (const FrameId frame : {3, 2, 1, 0}) EXPECT_EQ(pool.allocate(), frame);
  EXPECT_THROW(pool.allocate(), Error);

  pool.release(2);
  EXPECT_EQ(pool.num_cached(), 0) << "an evicted frame is no longer worth keeping";
}

TEST(FramePool, TouchesNoNewFrameWhileMoreThanTheSpareOnesAreCached) {
  FramePool pool({.frames = 100, .spare = 2});
  for (int i = 0; i < 10; ++i) {
    const FrameId frame = pool.allocate();
    EXPECT_EQ(frame, i % 3);
    pool.keep(frame, Worth::high);
    pool.release(frame);
  }
  for (int i = 0; i < 100; ++i) pool.allocate();
  EXPECT_EQ(pool.num_held(), 100) << "requests can still have the whole pool";
}

TEST(FramePool, ASharedFrameIsHeldUntilItsLastRelease) {
  FramePool pool({.frames = 1});
  const FrameId frame = pool.allocate();
  pool.hold(frame);
  pool.release(frame);
  EXPECT_EQ(pool.num_held(), 1);
  pool.release(frame);
  EXPECT_EQ(pool.num_free(), 1);
}

TEST(FramePool, EvictsWhatIsWorthLessFirstAndFreesWhatIsDiscarded) {
  FramePool pool({.frames = 3});
  for (const Worth worth : {Worth::high, Worth::low, Worth::high})
    pool.keep(pool.allocate(), worth);
  pool.keep(0, Worth::low);  // which does not lower it
  for (const FrameId frame : {0, 1, 2}) pool.release(frame);
  pool.discard(2);
  EXPECT_EQ(pool.num_free(), 1);
  for (const FrameId frame : {2, 1, 0}) EXPECT_EQ(pool.allocate(), frame);
}

TEST(PrefixTree, TellsKeysApartWhenAllHashesCollide) {
  PrefixTree tree([](const PageKey&) { return 7; }, 1);
  const std::array<std::int32_t, 2> tokens = {1, 2};
  const std::array<std::int32_t, 2> others = {1, 3};
  const std::array<PageKey, 4> keys = {{{.tokens = tokens},
                                        {.tokens = others},
                                        {.parent = 0, .tokens = tokens},
                                        {.tokens = tokens, .salt = "tenant"}}};
  for (NodeId node = 0; node < 4; ++node) {
    EXPECT_EQ(tree.find(keys[node]), absent);
    EXPECT_EQ(tree.pin(keys[node]), node);
  }
  tree.unpin(1);
  EXPECT_EQ(tree.find(keys[1]), absent);
  for (const NodeId node : {0, 2, 3}) EXPECT_EQ(tree.find(keys[node]), node);
}

TEST(PrefixTree, ANodeWithoutDataKeepsItsIdWhileItHasAChild) {
  PrefixTree tree(hash_page, 2);
  const std::array<std::int32_t, 1> tokens = {1};
  const NodeId parent = tree.pin({.tokens = tokens});
  const NodeId child = tree.pin({.parent = parent, .tokens = tokens});
  tree.set_page(child, Tier::device, 1, 42);
  for (const NodeId node : {parent, child}) tree.unpin(node);
  EXPECT_EQ(tree.find({.tokens = tokens}), parent);
  EXPECT_EQ(tree.page(child, Tier::device, 0), absent);
  EXPECT_EQ(tree.page(child, Tier::device, 1), 42);
  EXPECT_EQ(tree.page(child, Tier::host, 1), absent);
  tree.set_page(child, Tier::device, 1, absent);
  EXPECT_EQ(tree.size(), 0);
}

}  // namespace
}  // namespace octavo::engine
