// How many drafts steps get, on a simulated clock.

#include <gtest/gtest.h>

#include <numeric>

#include "engine/scenarios.h"

namespace octavo::engine {
namespace {

struct Outcome {
  double seconds = 0;
  double longest_step = 0;  ///< once the cost model has seen a few
  Stats stats = {};

  double drafts_per_step() const { return 1.0 * stats.drafts / stats.steps; }
};

struct Load {
  int streams = 1;
  int run = 1000;          ///< a token breaks the pattern once in so many
  double per_token = 0.0;  ///< seconds, beside the 1 that any step takes
  std::optional<double> target = {};
};

Outcome serve(const Load& load, Speculation speculation) {
  EngineConfig config = pool(4096, 512);
  config.speculation = std::move(speculation);
  if (load.target) config.target_itl_ms = 1e3 * *load.target;
  Simulator simulator(config);
  simulator.repeat_tokens(7, load.run);
  Outcome outcome;
  simulator.time_steps([&](const Step& step) {
    const double seconds = 1 + load.per_token * step.tokens;
    outcome.seconds += seconds;
    if (simulator.stats().steps > 20)
      outcome.longest_step = std::max(outcome.longest_step, seconds);
    return seconds;
  });
  for (int id = 0; id < load.streams; ++id) simulator.add(ask(id, 1, 500));
  expect_right(simulator, {0});
  outcome.stats = simulator.stats();
  return outcome;
}

Speculation tuned() { return {.max_drafts = 8, .lookup_max = 3}; }
Speculation fixed(int drafts) { return {.max_drafts = drafts, .is_fixed = true, .lookup_max = 3}; }

TEST(DraftTuner, IsNearTheBestFixedNumberUnderAnyLoad) {
  for (const int streams : {1, 8}) {
    for (const int run : {1, 3, 10, 1000}) {
      for (const double per_token : {0.01, 0.3}) {
        SCOPED_TRACE(testing::Message()
                     << streams << " streams, runs of " << run << ", " << per_token);
        const Load load{streams, run, per_token};
        const double plain = serve(load, {}).seconds;
        double best = plain;
        for (const int drafts : {1, 3, 8})
          best = std::min(best, serve(load, fixed(drafts)).seconds);
        const double seconds = serve(load, tuned()).seconds;
        EXPECT_LE(seconds, plain / 0.96);
        EXPECT_LE(seconds, best * 1.15);
      }
    }
  }
}

TEST(DraftTuner, AFixedNumberIsKeptEvenIfItDoesNotPay) {
  const Outcome outcome = serve({.run = 1, .per_token = 1}, fixed(4));
  EXPECT_GT(outcome.stats.computed_tokens, 4.8 * outcome.stats.steps);
  EXPECT_LT(serve({.run = 1, .per_token = 1}, tuned()).drafts_per_step(), 0.1);
}

TEST(DraftTuner, KeepsToALatencyTarget) {
  const Load load{.streams = 8, .per_token = 0.05, .target = 3};
  for (const Speculation& speculation : {tuned(), fixed(8)}) {
    const Outcome outcome = serve(load, speculation);
    EXPECT_LE(outcome.longest_step, 3);
    EXPECT_GT(outcome.drafts_per_step(), 16);
  }
}

TEST(DraftTuner, LeavesPromptsHalfOfTheSpareTokens) {
  EngineConfig config = pool(100, 13);
  config.speculation = fixed(15);
  Simulator simulator(config);
  simulator.repeat_tokens(2, 1000);
  simulator.add(ask(1, 4, 200));
  for (int i = 0; i < 4; ++i) simulator.step();
  EXPECT_EQ(share_of(1, simulator.step()), 13);
  simulator.add(ask(2, 100, 1));
  simulator.step();
  const Step& step = simulator.step();
  EXPECT_EQ(share_of(1, step), 7);
  EXPECT_EQ(share_of(2, step), 6);
  expect_right(simulator, {1, 2});
}

TEST(DraftTuner, AnAnswerStillSavesItsStateNowAndThen) {
  EngineConfig config = pool(400, 512);
  config.speculation = fixed(5);
  Simulator simulator(config, recurrent);
  simulator.repeat_tokens(3, 6);
  const Tokens prompt = random_tokens(20, 0);
  skipped(simulator, 1, prompt, 600);
  EXPECT_LT(simulator.stats().steps, 400);
  EXPECT_GE(skipped(simulator, 2, prompt + simulator.answer(1).tokens), 512);
}

}  // namespace
}  // namespace octavo::engine
