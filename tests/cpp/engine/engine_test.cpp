#include "engine/engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <array>
#include <cmath>
#include <future>

#include "engine/ranks.h"
#include "engine/scheduler.h"
#include "engine/tiny_model.h"

namespace octavo::engine {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class EngineOn : public OnDevice {
 protected:
  std::unique_ptr<Engine> start() {
    return std::make_unique<Engine>(tiny.spec, config, &tiny.checkpoint);
  }

  Answer answer_to(const SamplingParams& params, const Tokens& prompt = {1, 2, 3}) {
    return generate(*start(), {{0, prompt, params}})[0];
  }

  EngineConfig config = tiny_config(device);
};

Submission ask(RequestId id, int prompt_length, int max_tokens) {
  return {id, random_tokens(prompt_length, id), {.seed = id, .max_tokens = max_tokens}};
}

TEST_P(EngineOn, AStopTokenEndsTheAnswerButNotBeforeMinTokens) {
  SamplingParams params{.stop_token_ids = {7}, .logit_bias = {{7, 100}, {8, 50}}};
  EXPECT_THAT(answer_to(params).tokens, ElementsAre(7));
  params.min_tokens = 3;
  const Answer answer = answer_to(params);
  EXPECT_THAT(answer.tokens, ElementsAre(8, 8, 8, 7));
  EXPECT_EQ(answer.finish_reason, FinishReason::stop);
}

TEST_P(EngineOn, AnAnswerEndsAtMaxModelLen) {
  config.max_model_len = 10;
  const Answer answer = answer_to({});
  EXPECT_EQ(answer.tokens.size(), 7U);
  EXPECT_EQ(answer.finish_reason, FinishReason::length);
}

TEST_P(EngineOn, PenaltiesCountThePromptAndTheTokenInFlight) {
  const Answer answer = answer_to({.max_tokens = 4,
                                   .temperature = 0,
                                   .repetition_penalty = 100,
                                   .logit_bias = {{3, 200}, {4, 160}, {5, 120}, {6, 80}, {7, 40}}});
  EXPECT_THAT(answer.tokens, ElementsAre(4, 5, 6, 7));
}

TEST_P(EngineOn, EachRequestKeepsToItsOwnAllowedTokens) {
  std::vector<Submission> submissions = {ask(0, 5, 20), ask(1, 9, 20), ask(2, 3, 20)};
  submissions[0].params.allowed_token_ids = {{31, 32}};
  submissions[1].params.logit_bias = {{9, 100}};
  submissions[2].params.allowed_token_ids = {{TinyModel::vocab_size - 1}};
  Answers answers = generate(*start(), submissions);
  EXPECT_THAT(answers[0].tokens, Each(testing::AnyOf(31, 32)));
  EXPECT_EQ(answers[1].tokens, Tokens(20, 9));
  EXPECT_EQ(answers[2].tokens, Tokens(20, TinyModel::vocab_size - 1));
}

TEST_P(EngineOn, EditsMayOutgrowTheirBufferWhileAStepIsInFlight) {
  tiny.spec.vocab_size = 1 << 15;
  Engine engine(tiny.spec, config, nullptr);
  std::vector<Submission> submissions = {ask(0, 3, 8), ask(1, 250, 3)};
  submissions[0].params.logit_bias = {{5, 100}};
  Biases::ByToken biases;
  for (int token = 0; token < tiny.spec.vocab_size; ++token) {
    biases[token] = token == 30000 ? 0 : -100;
  }
  submissions[1].params.logit_bias = Biases(biases);
  submissions.insert(submissions.begin() + 1, ask(2, 100, 1));  // delays the large one by a step
  Answers answers = generate(engine, submissions);
  EXPECT_EQ(answers[0].tokens, Tokens(8, 5));
  EXPECT_EQ(answers[1].tokens, Tokens(3, 30000));
}

TEST_P(EngineOn, CachedPagesMayOutgrowAStepsUpload) {
  config.page_size = 1;
  config.num_pages = 1024;
  config.max_model_len = 512;
  config.max_num_seqs = 256;
  const auto engine = start();
  Submission submission = ask(0, 400, 1);
  submission.params.logprobs = 0;
  submission.params.temperature = 0;
  const float expected = generate(*engine, {submission})[0].logprobs.at(0).logprob;
  std::vector<Submission> crowd(256, submission);
  for (std::size_t id = 0; id < crowd.size(); ++id) crowd[id].id = id;
  for (const auto& [id, answer] : generate(*engine, crowd)) {
    EXPECT_EQ(answer.num_cached_tokens, 399);
    EXPECT_NEAR(answer.logprobs.at(0).logprob, expected, device.is_cuda() ? 0.22 : 0);
  }
  EXPECT_EQ(engine->stats().steps, 3) << "the crowd starts in one step";
}

TEST_P(EngineOn, OneRequestsNaNEndsThatRequestAlone) {
  constexpr int poison = 99;
  tiny.values("embedding")[poison * tiny.spec.hidden_size] = NAN;
  std::vector<Submission> submissions = {ask(0, 20, 10), ask(1, 20, 10), ask(2, 20, 10)};
  for (Submission& submission : submissions) submission.params.logit_bias = {{poison, -INFINITY}};
  submissions[1].prompt.back() = poison;
  const auto engine = start();
  Answers answers = generate(*engine, submissions);
  EXPECT_EQ(answers[1].finish_reason, FinishReason::error);
  EXPECT_THAT(answers[1].message, HasSubstr("not finite"));
  EXPECT_EQ(answers[0].tokens.size() + answers[2].tokens.size(), 20U);

  // The next requests get the pages that hold its NaN.
  submissions[1].prompt.assign(17, 1);
  for (const auto& [id, answer] : generate(*engine, submissions)) {
    EXPECT_EQ(answer.finish_reason, FinishReason::length);
  }
}

TEST_P(EngineOn, ABadRequestIsRefusedWithItsListAndHarmsNoNeighbour) {
  const auto engine = start();
  engine->add({ask(0, 20, 30)});
  const auto expect_refusal = [&](const Submission& bad, const char* cause) {
    const std::vector<Submission> list = {ask(1, 5, 5), bad};
    EXPECT_THAT([&] { engine->add(list); }, ThrowsMessage<InvalidArgument>(HasSubstr(cause)));
  };
  constexpr int size = TinyModel::vocab_size;
  expect_refusal({2, {}}, "the prompt is empty");
  expect_refusal({2, {size}}, "the prompt holds token 104");
  expect_refusal({2, {-1}}, "the prompt holds token -1");
  expect_refusal(ask(2, 256, 1), "max_model_len is 256");
  expect_refusal(ask(0, 5, 5), "id 0 is in use");
  expect_refusal(ask(1, 5, 5), "id 1 is in use");
  const std::pair<SamplingParams, const char*> cases[] = {
      {{.max_tokens = 0}, "max_tokens"},
      {{.max_tokens = 2, .min_tokens = 3}, "min_tokens"},
      {{.stop_token_ids = {size}}, "stop_token_ids"},
      {{.temperature = NAN}, "temperature"},
      {{.top_p = 0}, "top_p"},
      {{.top_k = -2}, "top_k"},
      {{.min_p = 1.5F}, "min_p"},
      {{.presence_penalty = NAN}, "presence_penalty"},
      {{.frequency_penalty = 3}, "frequency_penalty"},
      {{.repetition_penalty = 0}, "repetition_penalty"},
      {{.logit_bias = {{size, 1}}}, "logit_bias"},
      {{.logit_bias = {{1, NAN}}}, "logit_bias"},
      {{.allowed_token_ids = Tokens{}}, "allowed_token_ids"},
      {{.allowed_token_ids = Tokens{size}}, "allowed_token_ids"},
      {{.logprobs = 21}, "logprobs"},
      {{.prompt_logprobs = -1}, "prompt_logprobs"}};
  for (const auto& [params, cause] : cases) expect_refusal({2, {1}, params}, cause);

  Answers answers = await(*engine, 1);
  EXPECT_EQ(answers.size(), 1U);
  EXPECT_EQ(answers[0].tokens.size(), 30U);
  EXPECT_EQ(generate(*engine, {ask(0, 5, 5), ask(1, 5, 5)}).size(), 2U) << "both ids are free";
}

TEST_P(EngineOn, CallersDoNotWaitForTheThreadAndNoAbortIsLost) {
  std::promise<void> entered;
  std::promise<void> resume;
  std::once_flag once;
  config.prefix_hash = [&](const PageKey& key) {
    std::call_once(once, [&] {
      entered.set_value();
      resume.get_future().wait();
    });
    return hash_page(key);
  };
  config.max_num_batched_tokens = 16;
  config.max_num_seqs = 2;
  const auto engine = start();
  engine->add({ask(0, 10, 200), ask(1, 15, 200), ask(2, 15, 200)});
  entered.get_future().wait();  // the thread is now held in the middle of a commit

  engine->add({ask(3, 100, 200)});
  EXPECT_EQ(engine->stats().running + engine->stats().waiting, 4);
  engine->abort(std::array<RequestId, 6>{0, 1, 2, 3, 3, 99});
  resume.set_value();
  for (const auto& [id, answer] : await(*engine, 4)) {
    EXPECT_EQ(answer.finish_reason, FinishReason::abort);
  }
  EXPECT_EQ(engine->stats().held_pages, 0);
  EXPECT_EQ(generate(*engine, {ask(0, 40, 5)})[0].tokens.size(), 5U);
}

TEST_P(EngineOn, AFailureOfTheThreadReachesTheCaller) {
  config.prefix_hash = [](const PageKey&) -> std::uint64_t { throw DeviceError("it fell off"); };
  const auto engine = start();
  const auto says_why = ThrowsMessage<Error>(HasSubstr("it fell off"));
  EXPECT_THAT([&] { generate(*engine, {ask(0, 10, 20)}); }, says_why);
  EXPECT_THAT([&] { engine->add({ask(1, 10, 20)}); }, says_why);
}

TEST_P(EngineOn, ClosingWakesAPollAndRefusesWork) {
  const auto engine = start();
  auto poll = std::async(std::launch::async, [&] { engine->poll(std::chrono::hours(1)); });
  engine->close();
  engine->close();
  EXPECT_THROW(poll.get(), Error);
  EXPECT_THAT([&] { engine->add({ask(0, 5, 5)}); }, ThrowsMessage<Error>(HasSubstr("closed")));
}

TEST_P(EngineOn, LoadingCanBeInterrupted) {
  struct Interrupt {};
  EXPECT_THROW(Engine(tiny.spec, config, nullptr, [] { throw Interrupt{}; }), Interrupt);
  int matrices = 0;
  EXPECT_THROW(Ranks(tiny.spec, config, nullptr, [&] { return ++matrices < 3; }), Error);
  EXPECT_EQ(matrices, 3);
}

TEST_P(EngineOn, AStepCanBeGivenUpBetweenLayers) {
  config.enforce_eager = true;
  Ranks ranks(tiny.spec, config, &tiny.checkpoint, [] { return true; });
  Scheduler scheduler(config, ranks.info().groups, {.frames = 64});
  scheduler.add(std::make_shared<Request>(ask(0, 5, 5), RequestLimits{104, 256, 256}));
  ranks.prepare(scheduler.schedule());
  int layers = 0;
  EXPECT_FALSE(ranks.launch([&] { return ++layers < 2; }));
  EXPECT_EQ(layers, 2);
}

TEST_P(EngineOn, GraphsGiveTheBitsOfEagerSteps) {
  std::vector<Submission> submissions;
  for (const int length : {1, 3, 150, 9, 40, 17, 2, 64, 33, 5, 70}) {
    const auto id = static_cast<RequestId>(submissions.size());
    SamplingParams params{.seed = id, .max_tokens = 2 + length % 13, .logprobs = 3};
    if (length % 10 == 0) params.prompt_logprobs = 1;
    submissions.push_back({id, random_tokens(length, length), params});
  }
  config.max_num_batched_tokens = 141;
  for (const auto rounding : {ops::Rounding::none, ops::Rounding::per_row}) {
    for (model::WeightSpec* matrix : tiny.dense_matrices()) {
      matrix->quantize = rounding != ops::Rounding::none;
      matrix->rounding = rounding;
    }
    const auto answers = [&](bool is_eager) {
      config.enforce_eager = is_eager;
      Engine engine(tiny.spec, config, &tiny.checkpoint);
      return generate(engine, submissions);
    };
    Answers expected = answers(true);
    for (const auto& [id, answer] : answers(false)) expect_identical(answer, expected[id]);
  }
}

TEST_P(EngineOn, GraphsGiveTheBitsOfEagerStepsWithExperts) {
  tiny.add_experts();
  const auto answers = [&](bool is_eager) {
    config.enforce_eager = is_eager;
    return generate(*start(), {ask(0, 150, 5), ask(1, 1, 9), ask(2, 33, 2)});
  };
  Answers expected = answers(true);
  for (const auto& [id, answer] : answers(false)) expect_identical(answer, expected[id]);
}

TEST_P(EngineOn, PaddingLeavesTheCacheAlone) {
  device::SoleRank sole;
  Runner runner(tiny.spec, config, sole, &tiny.checkpoint, [] { return true; });
  const auto driver = device::open(device);
  const TensorView keys = runner.cache().layer(0).k;
  std::vector<std::uint8_t> bytes(2 * keys.elements());
  driver->fill(keys.data, 0xff, bytes.size(), {});  // NaN, which no key or value is
  driver->synchronize({});

  Scheduler scheduler(config, runner.info().groups, {.frames = 64});
  scheduler.add(std::make_shared<Request>(ask(0, 3, 5), RequestLimits{104, 256, 256}));
  runner.prepare(scheduler.schedule());
  ASSERT_TRUE(runner.launch([] { return true; }));
  EXPECT_EQ(runner.collect().samples.size(), 1);
  driver->copy(bytes.data(), keys.data, bytes.size(), {});
  driver->synchronize({});
  EXPECT_EQ(std::ssize(bytes) - std::ranges::count(bytes, 0xff),
            3 * 2 * tiny.attention(0).kv_heads * TinyModel::head_dim);
}

TEST(Buckets, WasteLittleAndHoldTheirOwnSizes) {
  constexpr int limit = 5000;
  for (int count = 0; count <= limit; ++count) {
    const int size = bucket_of(count, limit);
    ASSERT_GE(size, count);
    ASSERT_LE(size, std::min(limit, count + std::max(7, count / 16)));
    ASSERT_EQ(bucket_of(size, limit), size);
  }
}

TEST_P(EngineOn, BadOptionsAreRefusedByName) {
  const auto expect_refusal = [&](auto spoil, const char* cause) {
    config = tiny_config(device);
    spoil();
    EXPECT_THAT([&] { start(); }, ThrowsMessage<InvalidArgument>(HasSubstr(cause)));
  };
  expect_refusal([&] { config.page_size = 0; }, "block_size");
  expect_refusal([&] { config.num_pages = 0; }, "num_gpu_blocks_override");
  expect_refusal([&] { config.gpu_memory_utilization = 1.5; }, "gpu_memory_utilization");
  expect_refusal([&] { config.cache_formats.pop_back(); }, "2 cache formats for 3 layers");
  expect_refusal([&] { config.cache_formats[1].dtype = DType::f32; }, "cannot be float32");
  expect_refusal([&] { config.cache_formats[1].v_scales = {1, 0}; }, "KV scale");
  expect_refusal(
      [&] {
        config.enable_chunked_prefill = false;
        config.max_num_batched_tokens = 255;
      },
      "raise max_num_batched_tokens");
  expect_refusal([&] { tiny.attention(1).kv_heads = 3; }, "3 KV heads");
}

TEST_P(EngineOn, WeightsThatCannotFitAreRefusedBeforeLoading) {
  tiny.spec.hidden_size = tiny.spec.vocab_size = 1 << 22;
  EXPECT_THAT([&] { Engine(tiny.spec, config, nullptr); },
              ThrowsMessage<OutOfMemory>(HasSubstr("the weights need")));
}

long peak_resident_mib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss >> 10;
}

TEST_P(EngineOn, ScoringALongPromptTakesBoundedMemory) {
  constexpr int length = 8192;  // all its logits would take 4 GiB
  tiny.spec.vocab_size = 1 << 17;
  tiny.spec.hidden_size = 8;
  tiny.set_windows({64, 64, 64});
  config.max_model_len = length + 1;
  config.max_num_batched_tokens = length;
  config.num_pages = length / config.page_size;
  Engine engine(tiny.spec, config, nullptr);
  const long resident_before = peak_resident_mib();
  Submission submission = ask(0, length, 1);
  submission.params.prompt_logprobs = 0;
  const Answer answer = generate(engine, {submission})[0];

  ASSERT_EQ(answer.prompt_logprobs.size(), length - 1U);
  for (int i = 1; i < length; ++i) {
    ASSERT_EQ(answer.prompt_logprobs[i - 1].token, submission.prompt[i]);
    // Random weights this narrow make every token about equally likely.
    ASSERT_NEAR(answer.prompt_logprobs[i - 1].logprob, -17 * std::log(2), 0.5);
  }
  EXPECT_LT(engine.info().activation_bytes, std::size_t{1} << 30);
  EXPECT_LT(peak_resident_mib() - resident_before, 1024);
}

INSTANTIATE_TEST_SUITE_P(Devices, EngineOn, each_device(), device_label);

TEST(EngineOnTheCpu, SizesItsPoolFromMemoryWithoutTouchingIt) {
  const TinyModel tiny;
  EngineConfig config = tiny_config(Device::cpu());
  config.num_pages = std::nullopt;
  const long resident_before = peak_resident_mib();
  Engine engine(tiny.spec, config, &tiny.checkpoint);
  generate(engine, {ask(0, 100, 10)});
  const Info& info = engine.info();
  EXPECT_EQ(info.cache_bytes, info.token_capacity * TinyModel::num_layers * 2 * 2 * 32);
  EXPECT_EQ(engine.stats().free_pages + engine.stats().cached_pages, info.num_pages);
  EXPECT_GT(info.cache_bytes >> 20, 200U);
  EXPECT_LT(peak_resident_mib() - resident_before, 100);
}

}  // namespace
}  // namespace octavo::engine
