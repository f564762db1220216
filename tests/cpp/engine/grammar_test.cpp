#include "engine/grammar.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <stdexcept>

#include "core/integer.h"
#include "engine/tiny_model.h"

namespace octavo::engine {
namespace {

using testing::HasSubstr;

constexpr int vocab_size = TinyModel::vocab_size;
constexpr int answer_length = 40;

/// What may come next depends on every token so far, so that none can be lost or taken twice.
bool may_follow(std::uint64_t history, int token) { return random_bits(history, token) % 4 == 0; }
std::uint64_t extend(std::uint64_t history, int token) { return random_bits(history + 1, token); }

void write_mask(std::uint64_t history, std::span<std::uint32_t> mask) {
  std::ranges::fill(mask, 0);
  for (int token = 0; token < vocab_size; ++token) {
    mask[token / 32] |= (may_follow(history, token) ? 1U : 0U) << (token % 32);
  }
}

/// Called with the number of tokens so far, before each mask but the first.
using Hook = std::function<void(int)>;

class HashMatcher final : public Matcher {
 public:
  explicit HashMatcher(Hook hook) : hook_(std::move(hook)) {}

  void advance(std::int32_t token, std::span<std::uint32_t> mask) override {
    if (hook_) hook_(++length_);
    history_ = extend(history_, token);
    write_mask(history_, mask);
  }

  std::unique_ptr<Matcher> clone() const override { return std::make_unique<HashMatcher>(*this); }

 private:
  Hook hook_;
  int length_ = 0;
  std::uint64_t history_ = 0;
};

class HashGrammar final : public Grammar {
 public:
  explicit HashGrammar(Hook hook) : hook_(std::move(hook)) { write_mask(0, first_); }

  const Mask& first_mask() const override { return first_; }
  std::unique_ptr<Matcher> start() const override { return std::make_unique<HashMatcher>(hook_); }

 private:
  Hook hook_;
  Mask first_ = Mask(ceil_div(vocab_size, 32));
};

Submission unconstrained(RequestId id) {
  const int prompt_length = 5 + 11 * static_cast<int>(id);
  return {id, random_tokens(prompt_length, id), {.seed = id, .max_tokens = answer_length}};
}

Submission constrained(RequestId id, Hook hook = {}) {
  Submission submission = unconstrained(id);
  submission.grammar = std::make_shared<HashGrammar>(std::move(hook));
  return submission;
}

void expect_whole_and_grammatical(const Answer& answer) {
  EXPECT_EQ(std::ssize(answer.tokens), answer_length) << answer.message;
  std::uint64_t history = 0;
  for (const std::int32_t token : answer.tokens) {
    ASSERT_TRUE(may_follow(history, token));
    history = extend(history, token);
  }
}

class GrammarOn : public OnDevice {
 protected:
  std::unique_ptr<Engine> start() {
    return std::make_unique<Engine>(tiny.spec, config, &tiny.checkpoint);
  }

  EngineConfig config = tiny_config(device);
};

TEST_P(GrammarOn, LateMasksChunksAndPreemptionChangeNoAnswer) {
  const auto dawdle = [](int length) {
    if (length % 3 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(length % 16));
  };
  std::vector<Submission> crowd;
  Answers alone;
  for (RequestId id = 0; id < 6; ++id) {
    Submission submission = id % 3 == 2 ? unconstrained(id) : constrained(id);
    submission.params.presence_penalty = 1;
    submission.params.logprobs = submission.params.prompt_logprobs = 1;
    alone.merge(generate(*start(), {submission}));
    if (id % 3 == 0) submission.grammar = std::make_shared<HashGrammar>(dawdle);
    crowd.push_back(submission);
  }

  config.max_num_batched_tokens = 13;
  config.num_pages = ceil_div(160, config.page_size);
  const auto engine = start();
  for (const auto& [id, answer] : generate(*engine, crowd)) {
    if (crowd[id].grammar) expect_whole_and_grammatical(answer);
    if (!device.is_cuda()) expect_identical(answer, alone[id]);
  }
  EXPECT_GT(engine->stats().preemptions, 0);
  EXPECT_EQ(engine->stats().held_pages, 0);
}

TEST_P(GrammarOn, ALateMaskAdvancesNoDeltaRuleTwice) {
  tiny.make_recurrent(0);
  tiny.make_recurrent(2);
  Submission submission = constrained(0);
  submission.params.logprobs = 1;
  const Answer punctual = generate(*start(), {submission}).at(0);
  submission.grammar = std::make_shared<HashGrammar>([](int length) {
    std::this_thread::sleep_for(std::chrono::milliseconds(length % 3 == 0 ? 15 : 0));
  });
  Submission neighbour = unconstrained(1);  // which keeps steps coming meanwhile
  neighbour.params.max_tokens = 150;
  const Answer late = generate(*start(), {submission, neighbour}).at(0);
  expect_whole_and_grammatical(late);
  expect_identical(late, punctual);
}

TEST_P(GrammarOn, AStuckGrammarPausesNoOtherRequest) {
  std::promise<void> release;
  const auto stick = [released = release.get_future().share()](int length) {
    if (length == 3) released.wait();
  };
  const auto engine = start();
  engine->add({constrained(0, stick), constrained(1), unconstrained(2)});
  Answers answers = await(*engine, 2);
  release.set_value();
  expect_whole_and_grammatical(answers[1]);
  EXPECT_EQ(answers[2].finish_reason, FinishReason::length);
  EXPECT_LE(answers[0].tokens.size(), 3U);

  while (!answers[0].finish_reason) join(answers, engine->poll(std::chrono::seconds(1)));
  expect_whole_and_grammatical(answers[0]);
}

TEST_P(GrammarOn, ALateMaskDrawsFromTheSavedRowAndRunsNoTokenTwice) {
  for (const int ranks : {1, 2}) {
    config.tensor_parallel_size = ranks;
    config.ranks_share_gpu = true;
    std::unique_ptr<Engine> engine;
    // The mask after the first token comes only once the step that wanted it has been committed.
    const auto linger = [&](int length) {
      while (length == 1 && engine->stats().steps < 2) std::this_thread::yield();
    };
    engine = start();
    const Submission late = constrained(0, linger);
    const Answer answer = generate(*engine, {late})[0];
    EXPECT_GT(engine->stats().steps, answer_length);
    EXPECT_EQ(engine->stats().computed_tokens, std::ssize(late.prompt) + answer_length - 1);
    expect_identical(answer, generate(*start(), {constrained(0)})[0]);
  }
}

TEST_P(GrammarOn, ARequestThatWaitsForItsMaskCanBeAborted) {
  std::promise<void> stuck;
  std::promise<void> release;
  const auto engine = start();
  engine->add({constrained(0, [&](int /*length*/) {
    stuck.set_value();
    release.get_future().wait();
  })});
  stuck.get_future().wait();
  engine->abort(std::vector<RequestId>{0});
  EXPECT_EQ(await(*engine, 1)[0].finish_reason, FinishReason::abort);
  EXPECT_EQ(engine->stats().held_pages, 0);
  release.set_value();
}

TEST_P(GrammarOn, AGrammarThatFailsEndsOnlyItsOwnRequest) {
  const auto give_up = [](int length) {
    if (length == 4) throw std::runtime_error("too complex");
  };
  Answers answers = generate(*start(), {constrained(0, give_up), constrained(1)});
  EXPECT_EQ(answers[0].tokens.size(), 4U);
  EXPECT_EQ(answers[0].finish_reason, FinishReason::error);
  EXPECT_THAT(answers[0].message, HasSubstr("too complex"));
  expect_whole_and_grammatical(answers[1]);
}

TEST_P(GrammarOn, AllowedTokensNarrowTheGrammar) {
  Submission submission = constrained(0);
  Tokens& even = submission.params.allowed_token_ids.emplace();
  for (int token = 0; token < vocab_size; token += 2) even.push_back(token);
  const Answer answer = generate(*start(), {submission})[0];
  expect_whole_and_grammatical(answer);
  EXPECT_THAT(answer.tokens, testing::Each(testing::AnyOfArray(even)));
}

INSTANTIATE_TEST_SUITE_P(Devices, GrammarOn, each_device(), device_label);

}  // namespace
}  // namespace octavo::engine
