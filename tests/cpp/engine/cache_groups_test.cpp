// Scheduling for models with windows and states: what they hold, and where they can resume.

#include <gtest/gtest.h>

#include <algorithm>

#include "engine/scenarios.h"
#include "engine/shapes.h"

namespace octavo::engine {
namespace {

/// The most requests that decode at once, with no preemption, when many wait.
int most_decoding(const model::CacheGroups& groups, int frames, int length) {
  constexpr int answer = 600;
  EngineConfig config = pool(frames, 8192);
  config.max_model_len = length;
  Scheduler scheduler(config, groups, {.frames = frames});
  const RequestLimits limits{.vocab_size = 50, .max_model_len = length, .token_capacity = length};
  for (RequestId id = 0; id < 80; ++id) {
    scheduler.add(std::make_shared<Request>(ask(id, length - answer, answer), limits));
  }
  const std::vector<ops::Sample> samples(config.max_running());
  int most = 0;
  Step in_flight;
  for (int steps = 0; steps < answer && scheduler.stats().preemptions == 0; ++steps) {
    Step next = scheduler.schedule();
    scheduler.commit(in_flight, {samples});
    most = std::max(most, next.decodes);
    in_flight = std::move(next);
  }
  return most;
}

TEST(CacheGroups, Gemma4HoldsFiveTimesTheLongRequestsOfACacheThatKeepsEveryPage) {
  constexpr std::size_t bytes = std::size_t{40} << 30;
  constexpr int length = 32768;
  Needs without_windows = gemma4_26b();
  for (model::CacheNeed& need : without_windows) std::get<model::KvNeed>(need).window = 0;
  const auto requests = [&](const Needs& needs) {
    const model::CacheLayout layout = lay_out(needs, length);
    const auto frames = static_cast<int>(bytes / layout.frame_bytes());
    const int most = most_decoding(layout.groups, frames, length);
    const auto reported = Capacity(pool(frames, 8192), layout.groups, frames).max_requests(length);
    EXPECT_GE(most, reported);
    EXPECT_LE(most, reported + 2);
    return most;
  };
  const int kept = requests(without_windows);
  EXPECT_EQ(kept, 5);
  EXPECT_GE(requests(gemma4_26b()), 5 * (kept + 1));
}

TEST(CacheGroups, WithOnlyWindowsARequestMayBeFarLongerThanThePool) {
  Simulator simulator(pool(12, 64), {.page_size = 16, .paged = {{100, 1}}});
  skipped(simulator, 1, random_tokens(3000, 1), 500);
  EXPECT_EQ(simulator.stats().computed_tokens, 3499);
}

TEST(CacheGroups, AHitNeverUsesPagesThatAWindowGaveBack) {
  const Tokens prompt = random_tokens(2000, 0);
  const Tokens shorter(prompt.begin(), prompt.begin() + 700);
  Simulator roomy(pool(400, 64), windowed);
  Simulator tight(pool(70, 64), windowed);
  for (Simulator* simulator : {&roomy, &tight}) {
    EXPECT_EQ(skipped(*simulator, 1, prompt), 0);
    EXPECT_EQ(skipped(*simulator, 2, prompt), 1984);
  }
  EXPECT_EQ(skipped(roomy, 3, shorter), 688);
  EXPECT_EQ(skipped(tight, 3, shorter), 0) << "the window's pages there have been reused";
  EXPECT_EQ(skipped(tight, 4, shorter), 688);
}

TEST(CacheGroups, EveryFrameServesWhicheverGroupNeedsIt) {
  constexpr int frames = 120;
  EngineConfig config = pool(frames, 256);
  const Capacity capacity(config, all_kinds, frames);
  Simulator simulator(config, all_kinds);
  RequestId id = 0;
  for (int round = 0; round < 2; ++round) {
    // Short requests fill the pool with states, and a long one then fills it with full pages.
    const std::int64_t count = capacity.max_requests(15);
    EXPECT_EQ(count, (frames - capacity.headroom()) / 5);
    for (int i = 0; i < count; ++i) simulator.add(ask(++id, 5, 10));
    EXPECT_EQ(std::ssize(simulator.step().chunks), count);
    expect_right(simulator, {id});
    const auto longest = static_cast<int>(capacity.max_tokens());
    skipped(simulator, ++id, random_tokens(longest, round));
  }
}

TEST(CacheGroups, RequestsThatEndLeaveWholeFramesToOtherGroups) {
  Simulator simulator(pool(400, 256), recurrent);
  for (RequestId id = 0; id < 8; ++id) simulator.add(ask(id, 1, 2000));
  for (int step = 0; step < 1000; ++step) simulator.step();
  for (RequestId id = 1; id < 8; ++id) simulator.abort(id);
  EXPECT_EQ(simulator.stats().held_pages, ceil_div(1000, 64) + recurrent.state_parts);
}

TEST(CacheGroups, ALateMaskRunsNoTokenTwice) {
  Simulator simulator(pool(100, 64), all_kinds);
  simulator.delay_masks([calls = 0]() mutable { return ++calls % 3 != 0; });
  Submission submission = ask(1, 40, 60);
  submission.grammar = Simulator::grammar();
  simulator.add(submission);
  expect_right(simulator, {1});
  EXPECT_GT(simulator.redraws(), 20);
  EXPECT_EQ(simulator.stats().computed_tokens, 99);
}

TEST(CacheGroups, ARequestSavesFewStatesAndTheyGoWithItsPrefix) {
  Simulator simulator(pool(400, 512), recurrent);
  skipped(simulator, 1, random_tokens(20'000, 1), 300);
  // Two along the prompt, two at its end, and one at the end of the answer.
  EXPECT_EQ(simulator.stats().saved_states, 5);
  EXPECT_EQ(skipped(simulator, 2, random_tokens(17'000, 1)), 16'384);
  skipped(simulator, 3, random_tokens(25'000, 2));
  EXPECT_EQ(skipped(simulator, 4, random_tokens(20'000, 1)), 0);
}

/// The pools are so small that the pages in the middle of a prompt do not last.
class Resuming : public testing::TestWithParam<model::CacheGroups> {
 protected:
  Simulator simulator{pool(300, 256), GetParam()};
  const Tokens system = random_tokens(1000, 0);
};

TEST_P(Resuming, EachTurnComputesWhatChangedAndAtMost64More) {
  const Tokens begin_thought = {7, 8, 9, 10};
  Tokens history = system;
  std::ptrdiff_t unchanged = 0;
  for (int turn = 0; turn < 20; ++turn) {
    history = history + random_tokens(20 + 7 * turn, 100 + turn);
    const Tokens prompt = history + begin_thought;
    const std::int64_t before = simulator.stats().computed_tokens;
    skipped(simulator, turn, prompt, 400);
    const std::int64_t computed = simulator.stats().computed_tokens - before - 399;
    EXPECT_LE(computed, std::ssize(prompt) - unchanged + 64) << "turn " << turn;

    // The template drops the reasoning, and the tokens that began it.
    unchanged = std::ssize(history);
    const Tokens& answer = simulator.answer(turn).tokens;
    history = history + Tokens{11} + Tokens(answer.end() - 50, answer.end());
  }
}

TEST_P(Resuming, ATurnThatKeepsTheWholeAnswerResumesAtItsEnd) {
  Tokens history = system;
  for (int turn = 0; turn < 8; ++turn) {
    const int known = turn == 0 ? 0 : static_cast<int>(history.size()) - 1;
    history = history + random_tokens(30, 100 + turn);
    EXPECT_EQ(skipped(simulator, turn, history, 201 + turn), known / 16 * 16);
    history = history + simulator.answer(turn).tokens;
  }
}

TEST_P(Resuming, TheThirdRequestWithASystemPromptSkipsIt) {
  for (int id = 0; id < 8; ++id) {
    const int hit = skipped(simulator, id, system + random_tokens(4000, 100 + id), 40);
    EXPECT_TRUE(id < 2 || hit >= std::ssize(system) - 64) << "request " << id << ": " << hit;
  }
}

TEST_P(Resuming, ForksThatArriveTogetherShareTheirPrompt) {
  for (RequestId id = 0; id < 8; ++id) simulator.add(ask(id, system, 2));
  expect_right(simulator, {0, 3, 7});
  EXPECT_LT(simulator.stats().computed_tokens, 2 * std::ssize(system));
}

INSTANTIATE_TEST_SUITE_P(Groups, Resuming, testing::Values(windowed, recurrent, all_kinds));

}  // namespace
}  // namespace octavo::engine
