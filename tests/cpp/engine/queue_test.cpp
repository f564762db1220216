// Who starts when: followers, passing and priorities.

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "engine/scenarios.h"

namespace octavo::engine {
namespace {

using State = Request::State;

Submission with_priority(std::int64_t priority, Submission submission) {
  submission.priority = priority;
  return submission;
}

/// Steps until the request has a token, and returns how many steps that took.
int steps_to_first_token(Simulator& simulator, RequestId id) {
  int steps = 0;
  for (; simulator.answer(id).tokens.empty() && steps < 10'000; ++steps) simulator.step();
  return steps;
}

class Following : public testing::TestWithParam<model::CacheGroups> {};

TEST_P(Following, EqualPromptsThatArriveTogetherAreComputedOnce) {
  Simulator simulator(pool(1000, 8192), GetParam());
  for (RequestId id = 0; id < 4; ++id) simulator.add(ask(id, random_tokens(2000, 0), 1));
  expect_right(simulator, {0, 1, 2, 3});
  for (RequestId id = 0; id < 4; ++id) {
    EXPECT_EQ(simulator.answer(id).num_cached_tokens, id == 0 ? 0 : 1984);
  }
  EXPECT_EQ(simulator.stats().computed_tokens, 2000 + 3 * 16);
}

TEST_P(Following, SixteenCompletionsHoldOnePromptAndStartTwoStepsAfterOne) {
  const Tokens prompt = random_tokens(4000, 0);
  Simulator alone(pool(500, 2048), GetParam());
  alone.add(ask(0, prompt, 8));
  const int steps = steps_to_first_token(alone, 0);

  Simulator simulator(pool(500, 2048), GetParam());
  for (RequestId id = 0; id < 16; ++id) simulator.add(ask(id, prompt, 8));
  EXPECT_LE(steps_to_first_token(simulator, 15), steps + 2);
  EXPECT_EQ(simulator.stats().running, 16) << "the pool has no room for 16 prompts";
  expect_right(simulator, {0, 1, 15});
  EXPECT_EQ(simulator.stats().computed_tokens, 4000 + 15 * 16 + 16 * 7);
}

TEST_P(Following, PromptsThatBeginAlikeComputeThatPartOnce) {
  Simulator simulator(pool(1000, 8192), GetParam());
  for (RequestId id = 0; id < 4; ++id) {
    simulator.add(ask(id, random_tokens(1000, 9) + random_tokens(500, id), 2));
  }
  expect_right(simulator, {0, 1, 2, 3});
  for (const RequestId id : {1, 2, 3}) EXPECT_EQ(simulator.answer(id).num_cached_tokens, 992);
}

TEST_P(Following, AFollowerTakesOverFromALeaderThatIsAborted) {
  for (int steps = 0; steps < 6; ++steps) {
    Simulator simulator(pool(200, 128), GetParam());
    for (RequestId id = 0; id < 3; ++id) simulator.add(ask(id, random_tokens(500, 0), 20));
    for (int i = 0; i < steps; ++i) simulator.step();
    simulator.abort(0);
    expect_right(simulator, {1, 2});
    EXPECT_EQ(simulator.answer(2).num_cached_tokens, 496);
  }
}

INSTANTIATE_TEST_SUITE_P(Groups, Following,
                         testing::Values(full_only, windowed, recurrent, all_kinds));

TEST(Queue, NobodyWaitsForLittleOrForWhatItCannotShare) {
  const Tokens prompt = random_tokens(300, 0);
  const auto start_together = [&](const Submission& second, bool caching = true) {
    EngineConfig config = pool(100, 8192);
    config.enable_prefix_caching = caching;
    Simulator simulator(config);
    simulator.add(ask(0, prompt, 1));
    simulator.add(second);
    return share_of(1, simulator.step()) > 0;
  };
  Submission second = ask(1, prompt, 1);
  EXPECT_FALSE(start_together(second));
  EXPECT_TRUE(start_together(second, /*caching=*/false));
  second.cache_salt = "tenant";
  EXPECT_TRUE(start_together(second));
  EXPECT_TRUE(start_together(ask(1, random_tokens(100, 0) + random_tokens(100, 1), 1)));
}

TEST(Queue, AFollowerKeepsItsSeat) {
  EngineConfig config = pool(100, 64);
  config.max_num_seqs = 3;
  Simulator simulator(config);
  for (const RequestId id : {0, 1}) simulator.add(ask(id, random_tokens(200, 0), 50));
  for (const RequestId id : {2, 3}) simulator.add(ask(id, 4, 50));
  EXPECT_LT(steps_to_first_token(simulator, 1), 10);
  EXPECT_EQ(simulator.state(2), State::decoding);
  EXPECT_EQ(simulator.state(3), State::waiting);
  expect_right(simulator, {0, 1, 2, 3});
  EXPECT_EQ(simulator.stats().preemptions, 0);
}

TEST(Queue, AShortFollowerDoesNotWaitOutLongPrompts) {
  Simulator simulator(pool(2000, 256));
  simulator.add(ask(0, 6000, 1));
  simulator.add(ask(1, 5000, 1));
  simulator.add(ask(2, 7000, 1));
  simulator.add(ask(3, random_tokens(100, 2) + Tokens(5, 0), 1));
  EXPECT_LE(steps_to_first_token(simulator, 3), 4);
  EXPECT_EQ(simulator.answer(3).num_cached_tokens, 96);
}

/// Request 1 holds 10 of 30 pages for about 40 steps, and request 2 needs 28.
void block_a_long_request(Simulator& simulator) {
  simulator.add(ask(1, 120, 40));
  simulator.add(ask(2, 440, 1));
}

TEST(Queue, AShortRequestPassesALongOneThatWaitsForPages) {
  Simulator simulator(pool(30, 512));
  block_a_long_request(simulator);
  simulator.add(ask(3, 20, 5));
  EXPECT_EQ(steps_to_first_token(simulator, 3), 2);
  EXPECT_EQ(simulator.state(2), State::waiting);
  expect_right(simulator, {1, 2, 3});
  EXPECT_EQ(simulator.stats().preemptions, 0);
}

TEST(Queue, ThoseThatPassedArePreemptedAfterTheirGrace) {
  EngineConfig config = pool(30, 512);
  config.grace_steps = 20;
  Simulator simulator(config);
  block_a_long_request(simulator);
  simulator.add(ask(3, 40, 300));
  while (!simulator.answer(1).finish_reason) simulator.step();
  simulator.add(ask(4, 1, 1));
  for (int step = 0; step < config.grace_steps; ++step) {
    EXPECT_EQ(simulator.step().tokens, 1) << "request 3 goes on, and nobody else passes";
  }
  EXPECT_EQ(share_of(2, simulator.step()), 440);
  expect_right(simulator, {1, 2, 3, 4});
  EXPECT_EQ(simulator.stats().preemptions, 1);
}

TEST(Queue, ARequestThatWaitsForPagesIsNotLookedUpInEveryStep) {
  for (const bool is_passed : {false, true}) {
    int hashed = 0;
    EngineConfig config = pool(60, 1024);
    config.prefix_hash = [&](const PageKey& key) {
      ++hashed;
      return hash_page(key);
    };
    Simulator simulator(config);
    const Tokens prefix = random_tokens(320, 9);
    simulator.add(ask(0, prefix, 1));
    simulator.finish();
    simulator.add(ask(1, 120, 200));
    simulator.add(ask(2, prefix + random_tokens(560, 8), 1));
    if (is_passed) simulator.add(ask(3, 20, 200));
    for (int step = 0; step < 50; ++step) simulator.step();

    hashed = 0;
    for (int step = 0; step < 96; ++step) simulator.step();
    EXPECT_EQ(simulator.state(2), State::waiting);
    EXPECT_LT(hashed, 8 * 20) << "each look-up hashes the prefix's 20 pages";
    expect_right(simulator, {1, 2});
    EXPECT_EQ(simulator.answer(2).num_cached_tokens, 320);
  }
}

TEST(Queue, AnUrgentRequestStartsSoonThoughAnotherBrieflyHoldsASecondState) {
  int fitting_pools = 0;
  for (int frames = 10; frames < 30; ++frames) {
    std::vector<int> waits;
    for (int phase = 0; phase < 16; ++phase) {
      Simulator simulator(pool(frames, 512), recurrent);
      simulator.add(with_priority(-2, ask(0, 33, 100)));
      simulator.add(ask(1, 20, 100));
      for (int step = 0; step < 8 + phase; ++step) simulator.step();
      simulator.add(with_priority(-1, ask(2, 200, 1)));
      waits.push_back(steps_to_first_token(simulator, 2));
    }
    if (waits.back() > 10) continue;  // it does not fit beside request 0
    ++fitting_pools;
    EXPECT_LE(std::ranges::max(waits), 10) << frames << " frames";
  }
  EXPECT_GT(fitting_pools, 0);
  EXPECT_LT(fitting_pools, 20) << "no pool was tight";
}

TEST(Queue, AnUrgentRequestStartsSoonAfterALongPromptShrinksToItsWindow) {
  Simulator simulator(pool(500, 256), windowed);
  simulator.add(ask(1, 1000, 600));
  steps_to_first_token(simulator, 1);
  simulator.add(with_priority(-2, ask(0, 20'000, 100)));
  simulator.add(with_priority(-1, ask(2, 8500, 1)));
  while (simulator.state(0) != State::decoding) simulator.step();
  ASSERT_EQ(simulator.state(2), State::waiting);
  for (int step = 0; step < 4; ++step) simulator.step();
  EXPECT_EQ(simulator.state(2), State::prefilling);
  EXPECT_EQ(simulator.stats().preemptions, 1);
}

TEST(Queue, LowerPrioritiesStartFirst) {
  EngineConfig config = pool(100, 64);
  config.max_num_seqs = 1;
  Simulator simulator(config);
  RequestId id = 0;
  for (const int priority : {5, -2, 5, 0}) simulator.add(with_priority(priority, ask(id++, 9, 1)));
  for (const RequestId next : {1, 3, 0, 2}) {
    EXPECT_EQ(share_of(next, simulator.step()), 9);
    simulator.step();
  }
}

TEST(Queue, AnUrgentRequestPreemptsAsFewAsItMustForASeatOrForPages) {
  for (const bool lacks_seat : {false, true}) {
    EngineConfig config = pool(lacks_seat ? 100 : 12, 256);
    config.max_num_seqs = lacks_seat ? 3 : 8;
    Simulator simulator(config);
    for (const RequestId id : {3, 1, 2}) simulator.add(with_priority(id, ask(id, 50, 10)));
    simulator.step();
    simulator.add(ask(0, 50, 10));
    const Step& step = simulator.step();
    EXPECT_EQ(share_of(0, step), 50);
    EXPECT_EQ(share_of(1, step) + share_of(2, step), 2);
    expect_right(simulator, {0, 1, 2, 3});
    EXPECT_EQ(simulator.stats().preemptions, 1);
  }
}

TEST(Queue, ABurstOfUrgentRequestsTakesAFullEngineOverOneAStep) {
  EngineConfig config = pool(100, 512);
  config.max_num_seqs = 8;
  Simulator simulator(config);
  for (RequestId id = 0; id < 8; ++id) simulator.add(ask(id, 8, 50));
  simulator.step();
  for (RequestId id = 8; id < 16; ++id) simulator.add(with_priority(-1, ask(id, 40, 20)));
  EXPECT_LE(steps_to_first_token(simulator, 15), 9);
  expect_right(simulator, {0, 7, 8, 15});
  EXPECT_EQ(simulator.stats().preemptions, 8);
}

TEST(Queue, NobodyIsPreemptedInVain) {
  Simulator simulator(pool(30, 512));
  block_a_long_request(simulator);
  simulator.add(with_priority(1, ask(3, 20, 30)));
  expect_right(simulator, {1, 2, 3});
  EXPECT_EQ(simulator.stats().preemptions, 0);
}

TEST(Queue, AnUrgentPromptGetsTheBudgetBeforeShorterOnes) {
  Simulator simulator(pool(100, 64));
  simulator.add(ask(1, 20, 1));
  simulator.add(with_priority(-1, ask(2, 200, 1)));
  EXPECT_EQ(share_of(2, simulator.step()), 64);
  expect_right(simulator, {1, 2});
}

}  // namespace
}  // namespace octavo::engine
