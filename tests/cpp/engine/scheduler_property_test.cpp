// Random requests in random engines: no answer changes, no frame is lost, and nobody starves.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "engine/scenarios.h"

namespace octavo::engine {
namespace {

class SchedulerProperty : public testing::Test {
 protected:
  int between(int lowest, int highest) {
    return lowest + static_cast<int>(random_() % (highest - lowest + 1));
  }
  bool one_in(int times) { return between(1, times) == 1; }

  EngineConfig random_config() {
    EngineConfig config = pool(between(2, 24), between(1, 24), between(1, 5));
    config.max_model_len = between(8, 60);
    config.max_num_seqs = between(1, 8);
    config.grace_steps = between(0, 12);
    config.enable_prefix_caching = !one_in(4);
    config.enable_chunked_prefill = !one_in(4);
    if (!config.enable_chunked_prefill) config.max_num_batched_tokens = config.max_model_len;
    if (one_in(2)) config.prefix_hash = [](const PageKey& key) { return hash_page(key) % 2; };
    return config;
  }

  /// Any mix of a full group, two windows and a state.
  model::CacheGroups random_groups(int page_size) {
    model::CacheGroups groups{.page_size = page_size, .state_parts = one_in(2) ? between(1, 3) : 0};
    if (!one_in(4)) groups.paged.push_back({0, between(1, 4)});
    if (groups.paged.empty() || !one_in(4)) groups.paged.push_back({between(2, 9), between(1, 3)});
    if (one_in(4)) groups.paged.push_back({between(10, 20), between(1, 3)});
    return groups;
  }

  /// Prompts come from three stems and few tokens, so that they often share pages.
  Submission random_submission(RequestId id, int max_length) {
    Submission submission = ask(id, random_tokens(between(1, max_length), between(0, 2), 2), 1);
    if (one_in(2)) submission.prompt[between(1, submission.prompt.size()) - 1] = 2;
    submission.params.seed = between(0, 1);
    submission.params.max_tokens = between(1, 30);
    if (one_in(2)) submission.params.stop_token_ids = random_tokens(4, id);
    if (one_in(4)) submission.params.prompt_logprobs = 0;
    if (one_in(8)) submission.cache_salt = "tenant";
    if (one_in(4)) submission.grammar = Simulator::grammar();
    if (one_in(4)) submission.priority = between(-1, 1);
    return submission;
  }

  struct Setup {
    EngineConfig config;
    model::CacheGroups groups;
    int longest;  ///< of prompts
  };

  Setup random_setup(int seed, bool has_groups) {
    random_.seed(seed);
    EngineConfig config = random_config();
    model::CacheGroups groups{config.page_size, {{}}};
    if (has_groups) {
      groups = random_groups(config.page_size);
      config.num_pages = between(7, one_in(2) ? 24 : 80);
      if (one_in(4)) config.max_model_len += 80;  // long enough for every kind of landmark
      if (!config.enable_chunked_prefill) config.max_num_batched_tokens = config.max_model_len;
    }
    const Capacity capacity(config, groups, config.num_pages.value_or(0));
    return {config, groups, std::min<int>(config.max_model_len - 1, capacity.max_tokens())};
  }

  void run_one(int seed, bool has_groups) {
    constexpr int count = 25;
    Setup setup = random_setup(seed, has_groups);
    if (speculates) {
      setup.config.speculation = {
          .max_drafts = one_in(4) ? between(1, ops::max_drafts) : between(1, 4),
          .is_fixed = !one_in(4),
          .lookup_min = 1,
          .lookup_max = between(1, 3)};
    }
    const int longest = setup.longest;
    const int spare = one_in(3) ? between(0, 4) : PoolSize{}.spare;
    const bool has_host_tier = setup.config.enable_prefix_caching && !one_in(3);
    const int host_frames = has_host_tier ? between(1, one_in(3) ? 12 : 200) : 0;
    Simulator simulator(setup.config, setup.groups, spare, host_frames);
    if (speculates) simulator.repeat_tokens(between(1, 4), between(2, 12));
    const int steps_per_batch = between(1, 4);
    simulator.delay_transfers([&] { return !one_in(steps_per_batch); });
    simulator.delay_masks([&] { return one_in(speculates ? 4 : 2); });
    for (int id = 0; id < count; ++id) {
      simulator.add(random_submission(id, one_in(3) ? longest : std::min(longest, 8)));
      for (int steps = between(0, 6); steps > 0; --steps) simulator.step();
      if (one_in(4)) simulator.abort(between(std::max(0, id - 5), id));
    }
    simulator.finish();

    for (int id = 0; id < count; ++id) {
      const Answer& answer = simulator.answer(id);
      Answer expected = simulator.expected(id);
      if (answer.finish_reason == FinishReason::abort) {
        expected.finish_reason = FinishReason::abort;
        expected.tokens.resize(answer.tokens.size());
        expected.logprobs.resize(answer.tokens.size());
        if (answer.tokens.empty()) expected.prompt_logprobs.clear();
      }
      expect_identical(answer, expected);
    }
    const Stats stats = simulator.stats();
    preemptions += stats.preemptions;
    (setup.groups.state_parts > 0 ? hits_with_states : hits) += stats.prefix_hits;
    (setup.groups.state_parts > 0 ? host_hits_with_states : host_hits) += stats.host_hits;
    redraws += simulator.redraws();
    drafts += stats.drafts;
    accepted += std::reduce(stats.accepted_drafts.begin(), stats.accepted_drafts.end());
  }

  void run(int seeds, bool has_groups) {
    for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed);
      run_one(seed, has_groups);
    }
    EXPECT_GT(preemptions, 1000);
    EXPECT_GT(hits, 1000);
    EXPECT_GT(host_hits, 1000);
    EXPECT_GT(redraws, 1000);
  }

  std::int64_t preemptions = 0;
  std::int64_t hits = 0;
  std::int64_t hits_with_states = 0;
  std::int64_t host_hits = 0;
  std::int64_t host_hits_with_states = 0;
  std::int64_t redraws = 0;
  bool speculates = false;
  std::int64_t drafts = 0;
  std::int64_t accepted = 0;

 private:
  std::mt19937 random_;
};

TEST_F(SchedulerProperty, RandomArrivalsAbortsAndTinyPoolsChangeNoAnswer) {
  run(1000, /*has_groups=*/false);
}

TEST_F(SchedulerProperty, NorDoTheyWithWindowsAndStates) {
  run(2000, /*has_groups=*/true);
  EXPECT_GT(hits_with_states, 1000);
  EXPECT_GT(host_hits_with_states, 1000);
}

TEST_F(SchedulerProperty, NorDoDrafts) {
  speculates = true;
  run(700, /*has_groups=*/false);
  run(1500, /*has_groups=*/true);
  EXPECT_GT(hits_with_states, 1000);
  EXPECT_GT(accepted, 10'000);
  EXPECT_GT(drafts - accepted, 10'000);
}

TEST_F(SchedulerProperty, AnEndlessStreamOfShortRequestsStarvesNoLongOne) {
  int times_passed = 0;
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const Setup setup = random_setup(seed, /*has_groups=*/seed % 2 == 1);
    Simulator simulator(setup.config, setup.groups);
    simulator.add(ask(0, between(1, setup.longest), 30));
    simulator.add(ask(1, setup.longest, 1));
    std::int64_t turn = 0;  // the step at which the one before it had ended
    bool is_passed = false;
    RequestId id = 2;
    for (; simulator.state(1) == Request::State::waiting; ++id) {
      if (!simulator.answer(0).finish_reason) turn = simulator.stats().steps + 1;
      ASSERT_LE(simulator.stats().steps, turn + setup.config.grace_steps);
      ASSERT_LT(id, 1000);
      is_passed |= id > 2 && simulator.state(2) != Request::State::waiting;
      simulator.add(ask(id, 1, 30));
      simulator.step();
    }
    times_passed += is_passed ? 1 : 0;
    while (--id > 1) simulator.abort(id);
    expect_right(simulator, {0, 1});
  }
  EXPECT_GT(times_passed, 30);
}

TEST_F(SchedulerProperty, NorDoesAStreamThatSharesItsPrefixThroughBothTiers) {
  int times_passed = 0;
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Setup setup = random_setup(seed, /*has_groups=*/seed % 2 == 1);
    setup.config.enable_prefix_caching = true;
    Simulator simulator(setup.config, setup.groups, PoolSize{}.spare, between(1, 100));
    simulator.delay_transfers([&] { return one_in(2); });
    simulator.add(ask(0, between(1, setup.longest), 30));
    simulator.add(ask(1, setup.longest, 1));
    const int shared = between(1, setup.longest);
    // It may follow one that passed it, while that computes the tokens that they share.
    const int patience = setup.config.grace_steps + shared + 2;
    std::int64_t turn = 0;
    bool is_passed = false;
    RequestId id = 2;
    for (; simulator.state(1) == Request::State::waiting; ++id) {
      if (!simulator.answer(0).finish_reason) turn = simulator.stats().steps + 1;
      ASSERT_LE(simulator.stats().steps, turn + patience);
      ASSERT_LT(id, 1000);
      is_passed |= id > 2 && simulator.state(2) != Request::State::waiting;
      simulator.add(ask(id, random_tokens(between(1, shared), 1), 30));
      simulator.step();
    }
    times_passed += is_passed ? 1 : 0;
    while (--id > 1) simulator.abort(id);
    expect_right(simulator, {0, 1});
  }
  EXPECT_GT(times_passed, 30);
}

}  // namespace
}  // namespace octavo::engine
