#include <gtest/gtest.h>

#include "engine/scenarios.h"
#include "octavo/error.h"

namespace octavo::engine {
namespace {

TEST(Scheduler, DecodesGoFirstAndDoNotWaitForTheirCommit) {
  Simulator simulator(pool(100, 16));
  simulator.add(ask(1, 4, 20));
  simulator.step();
  simulator.add(ask(2, 200, 1));
  for (int i = 0; i < 10; ++i) {
    const Step& step = simulator.step();
    EXPECT_EQ(share_of(1, step), 1);
    EXPECT_EQ(share_of(2, step), 15);
  }
  expect_right(simulator, {1, 2});
}

TEST(Scheduler, AShortPromptDoesNotWaitOutLongOnes) {
  Simulator simulator(pool(8192, 512));
  for (const RequestId id : {1, 2, 3}) simulator.add(ask(id, 32768, 1));
  simulator.step();
  simulator.add(ask(4, 8, 1));
  simulator.step();
  simulator.step();
  expect_identical(simulator.answer(4), simulator.expected(4));
}

TEST(Scheduler, AStreamOfShortPromptsDoesNotStarveALongOne) {
  Simulator simulator(pool(1000, 32));
  simulator.add(ask(0, 320, 1));
  for (RequestId id = 1; id <= 21; ++id) {
    simulator.add(ask(id, 32, 1));
    simulator.step();
  }
  expect_identical(simulator.answer(0), simulator.expected(0));
}

TEST(Scheduler, AdmitsOnlyWhenTheWholePromptFits) {
  Simulator simulator(pool(10, 32));
  simulator.add(ask(1, 100, 30));
  simulator.add(ask(2, 100, 30));
  simulator.step();
  EXPECT_EQ(simulator.stats().running, 1);
  EXPECT_EQ(simulator.stats().held_pages, 7);
  expect_right(simulator, {1, 2});
}

TEST(Scheduler, TwoPromptsThatDoNotFitTogetherDoNotThrash) {
  Simulator simulator(pool(10, 32));
  for (const RequestId id : {1, 2}) simulator.add(ask(id, 100, 50));
  expect_right(simulator, {1, 2});
  EXPECT_EQ(simulator.stats().computed_tokens, 2 * 149);
}

TEST(Scheduler, PreemptionAtEveryStepInTurnChangesNothing) {
  // With pages of one slot, each extra page moves the preemption on by half a step.
  for (int num_pages = 40; num_pages < 78; ++num_pages) {
    for (const bool caching : {false, true}) {
      SCOPED_TRACE(num_pages);
      EngineConfig config = pool(num_pages, 7, 1);
      config.enable_prefix_caching = caching;
      Simulator simulator(config);
      Submission young = ask(2, 15, 25);
      young.params.prompt_logprobs = 0;
      simulator.add(ask(1, 10, 30));
      simulator.add(young);
      expect_right(simulator, {1, 2});
      EXPECT_LE(simulator.stats().preemptions, 1);
      EXPECT_LE(simulator.stats().computed_tokens, 3 * 39);
      EXPECT_TRUE(num_pages > 70 || simulator.stats().preemptions == 1);
    }
  }
}

TEST(Scheduler, PreemptsTheYoungest) {
  Simulator simulator(pool(3, 64));
  for (const RequestId id : {1, 2, 3}) simulator.add(ask(id, id == 1 ? 16 : 4, 8));
  simulator.step();
  const Step& step = simulator.step();
  EXPECT_EQ(share_of(1, step) + share_of(2, step), 2);
  EXPECT_EQ(share_of(3, step), 0);
  expect_right(simulator, {1, 2, 3});
}

TEST(Scheduler, WhatCanNeverFitIsRefusedOrEndsAsLength) {
  Simulator simulator(pool(4, 32));
  EXPECT_THROW(simulator.add(ask(1, 100, 1)), InvalidArgument);
  simulator.add(ask(2, 60, 100));
  simulator.finish();
  EXPECT_EQ(simulator.answer(2).tokens.size(), 5U);
  EXPECT_EQ(simulator.answer(2).finish_reason, FinishReason::length);
}

TEST(Scheduler, AFullHitStillComputesItsLastPage) {
  Simulator simulator(pool(20, 64));
  const Tokens prompt = random_tokens(64, 0);
  for (const RequestId id : {1, 2, 3}) {
    Submission submission = ask(id, prompt, 4);
    if (id == 3) submission.params.prompt_logprobs = 0;
    simulator.add(submission);
    expect_right(simulator, {id});
    EXPECT_EQ(simulator.answer(id).num_cached_tokens, id == 2 ? 48 : 0);
  }
  EXPECT_EQ(simulator.stats().prefix_queries, 3 * 64);
  EXPECT_EQ(simulator.stats().prefix_hits, 48);
  EXPECT_EQ(simulator.stats().cached_pages, 4) << "equal pages are kept once";
}

TEST(Scheduler, PromptsThatArriveTogetherShareTheirPrefix) {
  Simulator simulator(pool(100, 64));
  for (RequestId id = 0; id < 8; ++id) simulator.add(ask(id, random_tokens(130, 0), 2));
  expect_right(simulator, {0, 3, 7});
  EXPECT_LT(simulator.stats().computed_tokens, 3 * 130);
}

TEST(Scheduler, OnlyAnEqualPrefixWithAnEqualSaltIsShared) {
  EngineConfig config = pool(40, 64, 2);
  config.prefix_hash = [](const PageKey&) { return 0; };
  Simulator simulator(config);
  RequestId id = 0;
  const auto cached_tokens = [&](Tokens prompt, const char* salt) {
    Submission submission = ask(++id, std::move(prompt), 1);
    submission.cache_salt = salt;
    simulator.add(submission);
    expect_right(simulator, {id});
    return simulator.answer(id).num_cached_tokens;
  };
  EXPECT_EQ(cached_tokens({1, 2, 3, 4, 9}, ""), 0);
  EXPECT_EQ(cached_tokens({5, 6, 3, 4, 9}, ""), 0);
  EXPECT_EQ(cached_tokens({3, 4, 1, 2, 9}, ""), 0);
  EXPECT_EQ(cached_tokens({1, 2, 1, 2, 9}, ""), 2);
  EXPECT_EQ(cached_tokens({1, 2, 3, 4, 8}, ""), 4);
  EXPECT_EQ(cached_tokens({1, 2, 3, 4, 8}, "tenant"), 0);
  EXPECT_EQ(cached_tokens({1, 2, 3, 4, 7}, "tenant"), 4);
}

TEST(Scheduler, WithoutChunkingWholePromptsRunFirstAndAlone) {
  EngineConfig config = pool(100, 128);
  config.max_model_len = 128;
  config.enable_chunked_prefill = false;
  Simulator simulator(config);
  simulator.add(ask(1, 4, 10));
  simulator.step();
  simulator.add(ask(2, 100, 10));
  simulator.add(ask(3, 90, 10));
  for (const int tokens : {100, 90, 3}) EXPECT_EQ(simulator.step().tokens, tokens);
  expect_right(simulator, {1, 2, 3});
}

TEST(Scheduler, AnAbortAtAnyStepReturnsEveryPage) {
  for (int steps = 0; steps < 12; ++steps) {
    EngineConfig config = pool(20, 16);
    config.max_num_seqs = 2;  // so that the third is queued
    Simulator simulator(config);
    for (const RequestId id : {1, 2, 3}) simulator.add(ask(id, random_tokens(50, 0), 100));
    for (int i = 0; i < steps; ++i) simulator.step();
    for (const RequestId id : {1, 2, 3, 1}) {
      simulator.abort(id);
      EXPECT_EQ(simulator.answer(id).finish_reason, FinishReason::abort);
    }
    EXPECT_EQ(simulator.stats().held_pages, 0);
    simulator.add(ask(4, random_tokens(50, 0), 5));
    expect_right(simulator, {4});
  }
}

TEST(Scheduler, ASeatIsSentEachPageOnce) {
  Simulator simulator(pool(3000, 512));
  simulator.add(ask(1, 40'000, 100));
  int sent = 0;
  while (!simulator.answer(1).finish_reason) {
    for (const Chunk& chunk : simulator.step().chunks) sent += chunk.new_pages;
  }
  EXPECT_EQ(sent, ceil_div(40'099, 16));
  expect_right(simulator, {1});
}

TEST(Scheduler, AFailedRowEndsItsRequestAlone) {
  Simulator simulator(pool(20, 64));
  simulator.add(ask(1, 10, 10));
  simulator.add(ask(2, Tokens{1, 2, Simulator::poison}, 10));
  simulator.add(ask(3, 10, 10));
  expect_right(simulator, {1, 3});
  EXPECT_EQ(simulator.answer(2).finish_reason, FinishReason::error);
  EXPECT_TRUE(simulator.answer(2).tokens.empty());
}

}  // namespace
}  // namespace octavo::engine
