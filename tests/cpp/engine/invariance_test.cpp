// An answer depends on its request alone: to the bit on the CPU, and within rounding on a GPU.

#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>

#include "engine/tiny_model.h"

namespace octavo::engine {
namespace {

/// By device and cache format. "mixed" gives each layer its own format, scales and window.
class Invariance : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    const auto& [device, format] = GetParam();
    config = tiny_config(device_named(device));
    if (is_missing(config.device)) GTEST_SKIP() << "there is no CUDA device";
    if (format == "mixed") {
      config.cache_formats = {{DType::e4m3, {0.25F, 0.3F}, {0.5F, 2}, true},
                              {DType::bf16},
                              {DType::e4m3, {0.1F, 1}, {3, 3}}};
      tiny.set_windows({20, 0, 0});
    } else if (format == "experts") {
      tiny.add_experts();
    } else {
      config.cache_formats.assign(TinyModel::num_layers, {parse_dtype(format)});
    }
    config.enable_prefix_caching = false;
    alone = start();
    config.enable_prefix_caching = true;
  }

  std::unique_ptr<Engine> start() {
    return std::make_unique<Engine>(tiny.spec, config, &tiny.checkpoint);
  }

  /// The id picks one of three ways to sample. Odd ids score their prompts.
  static Submission ask(RequestId id, Tokens prompt, int max_tokens) {
    SamplingParams params{.seed = id, .max_tokens = max_tokens, .logprobs = 3};
    if (id % 3 == 0) params.temperature = 0;
    if (id % 3 == 1) std::tie(params.top_k, params.top_p, params.min_p) = std::tuple(30, 0.9, 0.02);
    if (id % 3 != 1) {
      params.presence_penalty = 0.5F;
      params.frequency_penalty = 0.7F;
      params.repetition_penalty = 1.3F;
    }
    if (id % 2 == 1) params.prompt_logprobs = 2;
    return {id, std::move(prompt), params};
  }

  /// Checks each answer against its request run alone, whole and with no prefix cache.
  Answers expect_unchanged(Engine& engine, const std::vector<Submission>& submissions) {
    Answers answers = generate(engine, submissions);
    for (const Submission& submission : submissions) {
      SCOPED_TRACE(testing::Message() << "request " << submission.id);
      const Answer& answer = answers[submission.id];
      EXPECT_EQ(std::ssize(answer.tokens), submission.params.max_tokens);
      expect_scored_alike(submission, answer);
      if (!config.device.is_cuda()) {
        expect_identical(answer, generate(*alone, {submission})[submission.id]);
      }
    }
    EXPECT_EQ(engine.stats().held_pages, 0);
    return answers;
  }

  TinyModel tiny;
  EngineConfig config;
  std::unique_ptr<Engine> alone;

 private:
  /// On a GPU, a last-bit difference can move a key or value to the cache's next code. Noise of
  /// FP16's size in this model's weights moves a log-probability by up to half of these bounds, and
  /// one wrong page moves some by 1 or more.
  float tolerance() const {
    if (!config.device.is_cuda()) return 0;
    const DType coarsest = config.cache_formats.front().dtype;
    return coarsest == DType::e5m2 ? 0.42F : coarsest == DType::e4m3 ? 0.22F : 0.03F;
  }

  /// Rounding may tip a draw, so this scores the tokens that were drawn, as one whole prompt.
  void expect_scored_alike(const Submission& submission, const Answer& answer) {
    Submission whole{.prompt = submission.prompt,
                     .params = {.max_tokens = 1, .prompt_logprobs = 0}};
    whole.prompt.insert(whole.prompt.end(), answer.tokens.begin(), answer.tokens.end());
    const std::vector<Logprobs> expected = generate(*alone, {whole})[0].prompt_logprobs;
    std::vector<Logprobs> actual = answer.prompt_logprobs;
    actual.insert(actual.end(), answer.logprobs.begin(), answer.logprobs.end());
    const std::size_t skipped =
        submission.params.prompt_logprobs ? 0 : submission.prompt.size() - 1;
    ASSERT_EQ(skipped + actual.size(), expected.size());
    for (std::size_t i = 0; i < actual.size(); ++i) {
      ASSERT_EQ(actual[i].token, expected[skipped + i].token);
      ASSERT_NEAR(actual[i].logprob, expected[skipped + i].logprob, tolerance()) << "at " << i;
    }
  }
};

TEST_P(Invariance, AcrossChunkSizesAndNeighbours) {
  std::vector<Submission> submissions;
  for (const int length : {15, 16, 17, 31, 32, 33, 1}) {
    submissions.push_back(ask(submissions.size(), random_tokens(length, length), 6));
  }
  for (const int budget : {1, 7, 16, 64}) {
    SCOPED_TRACE(testing::Message() << "budget " << budget);
    config.max_num_batched_tokens = budget;
    expect_unchanged(*start(), submissions);
  }
  config.max_num_batched_tokens = std::nullopt;
  config.enable_chunked_prefill = false;
  expect_unchanged(*start(), submissions);
}

TEST_P(Invariance, AcrossOrdersOfArrival) {
  config.max_num_seqs = 2;
  std::vector<Submission> submissions(4);
  for (int id = 0; id < 4; ++id) submissions[id] = ask(id, random_tokens(20 + id, id), 6);
  expect_unchanged(*start(), submissions);
  std::ranges::reverse(submissions);
  expect_unchanged(*start(), submissions);
}

TEST_P(Invariance, AcrossPrefixHitsEvenIfAllHashesCollide) {
  config.prefix_hash = [](const PageKey&) { return 0; };
  const auto engine = start();
  const auto cached_tokens = [&](RequestId id, const Tokens& prompt) {
    return expect_unchanged(*engine, {ask(id, prompt, 5)})[id].num_cached_tokens;
  };
  Tokens prompt = random_tokens(64, 0);
  EXPECT_EQ(cached_tokens(0, prompt), 0);
  EXPECT_EQ(cached_tokens(2, prompt), 48);
  EXPECT_EQ(cached_tokens(3, prompt), 0) << "scoring a prompt needs all its logits";
  ++prompt[20];
  EXPECT_EQ(cached_tokens(4, prompt), 16);
}

TEST_P(Invariance, WhenRequestsNameMorePagesThanThePoolHas) {
  // Where a frame holds three pages of a window, each request's last page there takes a whole one.
  config.num_pages = tiny.attention(0).window > 0 ? 17 : 14;
  const auto engine = start();
  const Tokens prompt = random_tokens(100, 0);
  expect_unchanged(*engine, {ask(0, prompt, 1)});
  std::vector<Submission> submissions;
  for (int id = 0; id < 16; id += 2) submissions.push_back(ask(id, prompt, 5));
  const std::int64_t steps_before = engine->stats().steps;
  expect_unchanged(*engine, submissions);
  EXPECT_EQ(engine->stats().steps - steps_before, 5) << "all eight run at once";
}

TEST_P(Invariance, WhenWindowsGiveTheirPagesBack) {
  tiny.set_windows({20, 0, 20});
  config.enable_prefix_caching = false;
  alone = start();
  config.enable_prefix_caching = true;
  config.page_size = 4;
  config.max_num_batched_tokens = 12;
  config.num_pages = 36;  // a request of 200 tokens would need 50 if every layer kept them all
  const auto engine = start();
  const auto cached_tokens = [&](RequestId id, int length) {
    return expect_unchanged(*engine, {ask(id, random_tokens(length, 0), 5)})[id].num_cached_tokens;
  };
  EXPECT_EQ(cached_tokens(0, 195), 0);
  EXPECT_EQ(cached_tokens(2, 195), 192);
  EXPECT_EQ(cached_tokens(4, 70), 0) << "the window's pages there have been reused";
  EXPECT_EQ(cached_tokens(6, 70), 68);

  std::vector<Submission> crowd(4);
  for (int id = 0; id < 4; ++id) crowd[id] = ask(id, random_tokens(30 + id, id), 60);
  expect_unchanged(*engine, crowd);
  EXPECT_GT(engine->stats().preemptions, 0);
}

TEST_P(Invariance, AcrossPreemption) {
  config.page_size = 4;
  config.max_num_batched_tokens = 12;
  std::vector<Submission> submissions(4);
  for (int id = 0; id < 4; ++id) submissions[id] = ask(id, random_tokens(9 + 3 * id, id), 20);
  for (const int num_pages : {10, 13, 16, 19}) {
    SCOPED_TRACE(testing::Message() << num_pages << " pages");
    config.num_pages = num_pages;
    config.enable_prefix_caching = num_pages % 2 == 0;
    const auto engine = start();
    expect_unchanged(*engine, submissions);
    EXPECT_GT(engine->stats().preemptions, 0);
  }
}

TEST_P(Invariance, AcrossTheHostTier) {
  config.page_size = 4;
  config.max_num_batched_tokens = 12;
  config.num_pages = 19;
  config.kv_offloading_size = 0.01;
  const auto engine = start();
  for (const int expected : {0, 48}) {
    for (const RequestId id : {0, 2, 4}) {
      const Submission submission = ask(id, random_tokens(50, id), 5);
      EXPECT_EQ(expect_unchanged(*engine, {submission})[id].num_cached_tokens, expected);
    }
  }
  EXPECT_EQ(engine->stats().host_hits, 3 * 48);

  std::vector<Submission> crowd(4);
  for (int id = 0; id < 4; ++id) crowd[id] = ask(id, random_tokens(9 + 3 * id, 9 + id), 30);
  const std::int64_t loads = engine->stats().host_loads;
  expect_unchanged(*engine, crowd);
  EXPECT_GT(engine->stats().host_loads, loads) << "preempted requests resume from the host";
  EXPECT_EQ(engine->stats().held_host_pages, 0);
}

INSTANTIATE_TEST_SUITE_P(
    Formats, Invariance,
    testing::Combine(each_device(),
                     testing::Values("fp8_e4m3", "fp8_e5m2", "bfloat16", "float16", "mixed")),
    [](const auto& info) { return std::get<0>(info.param) + "_" + std::get<1>(info.param); });

// On a GPU, a last-bit difference can change a token's experts, which no tolerance covers.
INSTANTIATE_TEST_SUITE_P(Experts, Invariance, testing::Values(std::tuple("cpu", "experts")));

}  // namespace
}  // namespace octavo::engine
