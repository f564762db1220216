// Scheduling with a host tier. The simulator makes each transfer as late as it is told to.

#include <gtest/gtest.h>

#include "engine/scenarios.h"

namespace octavo::engine {
namespace {

constexpr int frames = 60;

class HostTierWith : public testing::TestWithParam<model::CacheGroups> {
 protected:
  Simulator start(int host_frames = 2000) const {
    return {pool(frames, 128), GetParam(), PoolSize{}.spare, host_frames};
  }

  /// A request that takes every frame of the device.
  Submission flood(RequestId id) const {
    const Capacity capacity(pool(frames, 128), GetParam(), frames);
    return ask(id, static_cast<int>(capacity.max_tokens()), 1);
  }

  void evict_all(Simulator& simulator, RequestId id) const {
    simulator.add(flood(id));
    expect_right(simulator, {id});
  }

  const Tokens prompt = random_tokens(400, 0);
};

TEST_P(HostTierWith, AConversationComesBackAfterTheDeviceHasLostIt) {
  Simulator simulator = start();
  EXPECT_EQ(skipped(simulator, 1, prompt, 50), 0);
  evict_all(simulator, 2);
  const Tokens next_turn = prompt + simulator.answer(1).tokens + random_tokens(20, 1);
  EXPECT_EQ(skipped(simulator, 3, next_turn), 448);
  const Stats stats = simulator.stats();
  EXPECT_EQ(stats.host_hits, 448);
  EXPECT_EQ(stats.prefix_hits, 0);
  EXPECT_EQ(stats.host_queries, stats.prefix_queries);

  EXPECT_EQ(skipped(simulator, 4, next_turn), 464);
  EXPECT_EQ(simulator.stats().prefix_hits, 464) << "it is on the device again";
  EXPECT_EQ(simulator.stats().host_loads, stats.host_loads);
  EXPECT_EQ(simulator.stats().host_stores, stats.host_stores) << "nothing is copied twice";
}

TEST_P(HostTierWith, AnotherSaltFindsNothingThere) {
  Simulator simulator = start();
  skipped(simulator, 1, prompt);
  evict_all(simulator, 2);
  Submission salted = ask(3, prompt, 1);
  salted.cache_salt = "tenant";
  simulator.add(salted);
  expect_right(simulator, {3});
  EXPECT_EQ(simulator.stats().host_loads, 0);
}

TEST_P(HostTierWith, OthersRunWhileAPrefixComesBackOnceForAllWhoWantIt) {
  Simulator simulator = start();
  skipped(simulator, 1, random_tokens(100, 0));
  evict_all(simulator, 2);
  simulator.add(ask(3, 4, 10));
  while (simulator.answer(3).tokens.empty()) simulator.step();
  bool is_late = true;
  simulator.delay_transfers([&] { return is_late; });
  simulator.add(ask(4, random_tokens(100, 0), 3));
  EXPECT_EQ(share_of(3, simulator.step()), 1);
  const std::int64_t loads = simulator.stats().host_loads;
  simulator.add(ask(5, random_tokens(100, 0), 3));
  for (int i = 0; i < 5; ++i) {
    const Step& step = simulator.step();
    EXPECT_EQ(share_of(3, step), 1);
    EXPECT_EQ(step.tokens, 1);
  }
  is_late = false;
  expect_right(simulator, {3, 4, 5});
  EXPECT_EQ(simulator.answer(5).num_cached_tokens, 96);
  EXPECT_EQ(simulator.stats().host_loads, loads);
}

TEST_P(HostTierWith, APreemptedRequestResumesFromIt) {
  Simulator simulator = start();
  simulator.add(ask(1, prompt, 100));
  while (simulator.answer(1).tokens.size() < 40) simulator.step();
  Submission urgent = flood(2);
  urgent.priority = -1;
  simulator.add(urgent);
  expect_right(simulator, {1, 2});
  EXPECT_EQ(simulator.stats().preemptions, 1);
  EXPECT_LE(simulator.stats().computed_tokens, std::ssize(urgent.prompt) + 499 + 16);
}

TEST_P(HostTierWith, AFrameMayBeTakenWhileItIsBeingCopied) {
  // The request is aborted or preempted, and its frames evicted, with its stores or loads undone.
  for (const bool is_loading : {false, true}) {
    for (const bool aborts : {false, true}) {
      for (int steps = 1; steps < 8; ++steps) {
        Simulator simulator = start();
        if (is_loading) {
          skipped(simulator, 0, prompt);
          evict_all(simulator, 1);
        }
        bool is_late = true;
        simulator.delay_transfers([&] { return is_late; });
        simulator.add(ask(2, prompt, 30));
        for (int i = 0; i < steps; ++i) simulator.step();
        if (aborts) simulator.abort(2);
        Submission urgent = flood(3);
        urgent.priority = -1;
        simulator.add(urgent);
        for (int i = 0; i < 20; ++i) simulator.step();
        is_late = false;
        expect_right(simulator, {3});
        if (!aborts) expect_right(simulator, {2});
        skipped(simulator, 4, prompt, 5);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Groups, HostTierWith,
                         testing::Values(full_only, windowed, recurrent, all_kinds));

TEST(HostTier, ItEvictsTheEndsOfTheOldestPrefixesFirst) {
  Simulator simulator(pool(11, 64), full_only, PoolSize{}.spare, /*host_frames=*/24);
  for (const RequestId id : {1, 2, 3}) skipped(simulator, id, random_tokens(161, id));
  EXPECT_EQ(skipped(simulator, 4, random_tokens(161, 2)), 160);
  EXPECT_EQ(skipped(simulator, 5, random_tokens(161, 1)), 64);
}

TEST(HostTier, OneThatIsTooSmallKeepsTheStartOfAPrompt) {
  Simulator simulator(pool(11, 64), full_only, PoolSize{}.spare, /*host_frames=*/4);
  skipped(simulator, 1, random_tokens(161, 1));
  EXPECT_EQ(simulator.stats().host_stores, 4);
  EXPECT_EQ(simulator.stats().cached_host_pages, 4);
}

}  // namespace
}  // namespace octavo::engine
