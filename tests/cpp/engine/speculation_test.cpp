// Speculation changes no answer, whoever drafts: to the bit on the CPU, and within rounding on a
// GPU.

#include <gmock/gmock.h>

#include <numeric>
#include <random>
#include <tuple>

#include "engine/tiny_model.h"
#include "engine/token_rules.h"

namespace octavo::engine {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int vocab_size = TinyModel::vocab_size;

/// By device and method. The heads are random, so requests keep to a few tokens, and a head's draft
/// is often right by chance.
class Speculating : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (is_missing(device)) GTEST_SKIP() << "there is no CUDA device";
    if (method == "mtp" || method == "eagle3") make_head();
  }

  void make_head() {
    model::ModelSpec& spec = other.spec;
    const int hidden = spec.hidden_size;
    spec.layers.resize(1);
    model::FusionSpec& fusion = spec.fusion.emplace();
    fusion.embedding_norm = other.add_norm("embedding_norm", hidden);
    fusion.hidden_norm = other.add_norm("hidden_norm", hidden);
    if (method == "mtp") {
      fusion.projection = {{other.add_matrix("fc", {hidden, 2 * hidden})}};
      return;
    }
    fusion.taps = {0, 2};
    fusion.taps_projection = {{other.add_matrix("fc", {hidden, 2 * hidden})}};
    fusion.norms_output = fusion.borrows_head = false;
    const model::AttentionSpec& attention = other.attention(0);
    const int width = (attention.heads + 2 * attention.kv_heads) * attention.head_dim;
    other.attention(0).qkv = {{other.add_matrix("qkv", {width, 2 * hidden})}};
    spec.head.tokens = {7, 6, 5, 4, 3, 2, 1, 0};
    spec.head.table = {{other.add_matrix("few", {8, hidden})}};
  }

  std::unique_ptr<Engine> start_plain() {
    return std::make_unique<Engine>(tiny.spec, config, &tiny.checkpoint);
  }

  std::unique_ptr<Engine> start(int drafts, bool is_fixed = true) {
    EngineConfig own = config;
    own.speculation = {.max_drafts = drafts, .is_fixed = is_fixed, .lookup_max = 3};
    if (method != "ngram") {
      own.speculation.drafter = other.spec;
      own.speculation.checkpoint = &other.checkpoint;
      own.cache_formats.resize(TinyModel::num_layers + other.spec.layers.size(),
                               own.cache_formats[0]);
    }
    return std::make_unique<Engine>(tiny.spec, own, &tiny.checkpoint);
  }

  int between(int lowest, int highest) {
    return lowest + static_cast<int>(random_() % (highest - lowest + 1));
  }
  bool one_in(int times) { return between(1, times) == 1; }

  Submission random_submission(RequestId id) {
    Submission submission{id, random_tokens(between(1, 30), between(0, 2), 3)};
    SamplingParams& params = submission.params;
    params = {
        .seed = id, .max_tokens = between(1, 40), .allowed_token_ids = {{0, 1, 2}}, .logprobs = 2};
    if (one_in(3)) params.temperature = 0;
    if (one_in(3)) params.top_p = 0.8F;
    if (one_in(3))
      std::tie(params.frequency_penalty, params.repetition_penalty) = std::pair(0.2F, 1.2F);
    if (one_in(4)) params.prompt_logprobs = 1;
    if (one_in(3)) {
      params.stop_token_ids = {2};
      params.min_tokens = between(0, *params.max_tokens);
    } else if (one_in(2)) {
      submission.grammar = without_runs(any_tokens(vocab_size), {{0, 0, 0, 0}, {1, 2, 1}});
    }
    return submission;
  }

  /// A GPU may draw other tokens, so there `plain` scores those that were drawn.
  void expect_plain(Engine& plain, const Submission& submission, const Answer& answer) const {
    SCOPED_TRACE(testing::Message() << "request " << submission.id);
    if (!device.is_cuda() || config.batch_invariant) {
      Answer expected = generate(plain, {submission})[submission.id];
      if (answer.finish_reason == FinishReason::abort) {
        expected.finish_reason = FinishReason::abort;
        expected.tokens.resize(answer.tokens.size());
        expected.logprobs.resize(answer.tokens.size());
        if (answer.tokens.empty()) expected.prompt_logprobs.clear();
      }
      return expect_identical(answer, expected);
    }
    EXPECT_NE(answer.finish_reason, FinishReason::error) << answer.message;
    Submission whole{.prompt = submission.prompt,
                     .params = {.max_tokens = 1, .prompt_logprobs = 0}};
    whole.prompt.insert(whole.prompt.end(), answer.tokens.begin(), answer.tokens.end());
    const std::vector<Logprobs> scores = generate(plain, {whole})[0].prompt_logprobs;
    for (std::size_t i = 0; i < answer.tokens.size(); ++i) {
      // The bound that invariance_test.cpp explains, for a 16-bit cache.
      ASSERT_NEAR(answer.logprobs[i].logprob, scores[submission.prompt.size() - 1 + i].logprob,
                  0.03);
    }
  }

  /// Crowds of random requests, of which some are aborted, in random engines with tiny pools.
  void check_random_engines(int seeds) {
    Stats total;
    for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed);
      random_.seed(seed);
      config.page_size = 4;
      config.num_pages = 64;
      config.max_num_batched_tokens = 128;
      config.kv_offloading_size = 0;
      const auto plain = start_plain();
      config.num_pages = between(22, 36);
      config.max_num_batched_tokens = one_in(2) ? between(5, 24) : 64;
      config.kv_offloading_size = one_in(2) ? 0.001 : 0;
      const auto engine = start(one_in(4) ? ops::max_drafts : between(1, 4), seed % 4 != 3);

      std::vector<Submission> crowd(10);
      for (std::size_t id = 0; id < crowd.size(); ++id) crowd[id] = random_submission(id);
      engine->add(crowd);
      Answers answers;
      const auto goes_on = [&](const Submission& each) { return !answers[each.id].finish_reason; };
      while (std::ranges::any_of(crowd, goes_on)) {
        join(answers, engine->poll(std::chrono::minutes(1)));
        if (answers[1].tokens.size() > 5) engine->abort(std::array<RequestId, 2>{1, 8});
      }
      for (const Submission& each : crowd) expect_plain(*plain, each, answers[each.id]);
      const Stats stats = engine->stats();
      EXPECT_EQ(stats.held_pages, 0);
      total.preemptions += stats.preemptions;
      total.drafts += stats.drafts;
      total.accepted_drafts[0] += accepted(stats);
    }
    EXPECT_GT(accepted(total), 5 * seeds);
    EXPECT_GT(total.drafts - accepted(total), 5 * seeds);
    preemptions = total.preemptions;
  }

  static std::int64_t accepted(const Stats& stats) {
    return std::reduce(stats.accepted_drafts.begin(), stats.accepted_drafts.end());
  }

  const Device device = device_named(std::get<0>(GetParam()));
  const std::string method = std::get<1>(GetParam());
  TinyModel tiny;
  TinyModel other{/*num_kv_heads=*/1};
  EngineConfig config = tiny_config(device, DType::f16);
  std::int64_t preemptions = 0;

 private:
  std::mt19937 random_;
};

TEST_P(Speculating, ChangesNoAnswerInACrowd) {
  check_random_engines(6);
  EXPECT_GT(preemptions, 0);
}

TEST_P(Speculating, NorWithWindowsAndStates) {
  tiny.set_windows({0, 0, 9});
  tiny.make_recurrent(1);
  check_random_engines(4);
}

TEST_P(Speculating, NorWithTwoRanks) {
  tiny.make_recurrent(1);
  config.tensor_parallel_size = 2;
  config.ranks_share_gpu = true;
  check_random_engines(2);
}

TEST_P(Speculating, NorOneBitOnAGpuWithBatchInvariance) {
  if (!device.is_cuda()) GTEST_SKIP() << "the CPU is always invariant";
  tiny.make_recurrent(1);
  config.batch_invariant = true;
  check_random_engines(3);
}

TEST_P(Speculating, NoDraftRunsPastAnEnd) {
  config.page_size = 4;
  config.max_model_len = 29;
  const auto plain = start_plain();
  const auto engine = start(5);
  const Tokens prompt(6, 1);
  const auto expect_ends = [&](const Submission& submission, std::size_t length, FinishReason why) {
    const Answer answer = generate(*engine, {submission})[0];
    EXPECT_EQ(answer.tokens.size(), length);
    EXPECT_EQ(answer.finish_reason, why);
    EXPECT_EQ(answer.message, generate(*plain, {submission})[0].message);
  };
  const SamplingParams ones{
      .temperature = 0, .logit_bias = {{1, 100}}, .allowed_token_ids = {{1, 2}}};
  expect_ends({0, prompt, ones}, 23, FinishReason::length);
  for (int length = 1; length <= 14; ++length) {
    SCOPED_TRACE(testing::Message() << "after " << length);
    Submission submission{0, prompt, ones};
    submission.params.max_tokens = length;
    expect_ends(submission, length, FinishReason::length);

    submission.params = ones;
    submission.params.stop_token_ids = {2};
    submission.grammar = without_runs(any_tokens(vocab_size), {Tokens(length, 1)});
    expect_ends(submission, length, FinishReason::stop);
    submission.params.allowed_token_ids = {{1}};
    expect_ends(submission, length - 1, FinishReason::error);

    submission = {0, prompt, ones};
    submission.params.logit_bias = {{1, 50}, {2, 100}};
    submission.params.stop_token_ids = {2};
    submission.params.min_tokens = length - 1;
    expect_ends(submission, length, FinishReason::stop);
  }
  EXPECT_GT(accepted(engine->stats()), 100);
}

TEST_P(Speculating, GraphsGiveTheBitsOfEagerSteps) {
  tiny.make_recurrent(1);
  std::vector<Submission> crowd(11);
  for (std::size_t id = 0; id < crowd.size(); ++id) {
    crowd[id] = random_submission(id);
    crowd[id].grammar = nullptr;  // a late mask would change the batches
  }
  const auto answers = [&](bool is_eager) {
    config.enforce_eager = is_eager;
    return generate(*start(3), crowd);
  };
  Answers expected = answers(true);
  for (const auto& [id, answer] : answers(false)) expect_identical(answer, expected[id]);
}

INSTANTIATE_TEST_SUITE_P(Methods, Speculating,
                         testing::Combine(each_device(),
                                          testing::Values("ngram", "draft_model", "mtp", "eagle3")),
                         [](const auto& info) {
                           return std::get<0>(info.param) + "_" + std::get<1>(info.param);
                         });

class OwnDrafter : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    config.speculation = {
        .max_drafts = 4, .is_fixed = true, .drafter = tiny.spec, .checkpoint = &tiny.checkpoint};
    config.cache_formats.resize(2 * TinyModel::num_layers, config.cache_formats[0]);
  }

  EngineConfig config = tiny_config(device, DType::f16);
};

TEST_P(OwnDrafter, IsAlwaysRightAtAnyTemperature) {
  config.max_num_batched_tokens = 24;
  Engine engine(tiny.spec, config, &tiny.checkpoint);
  std::vector<Submission> crowd(6);
  for (int id = 0; id < 6; ++id) {
    crowd[id] = {RequestId(id),
                 random_tokens(20 + 9 * id, id % 2),
                 {.seed = RequestId(id), .max_tokens = 50, .temperature = id / 4.0F}};
  }
  generate(engine, crowd);
  const Stats stats = engine.stats();
  const std::int64_t accepted =
      std::reduce(stats.accepted_drafts.begin(), stats.accepted_drafts.end());
  EXPECT_GT(stats.drafts, 150);
  EXPECT_GT(stats.prefix_hits, 0);
  EXPECT_GE(accepted, (device.is_cuda() ? 0.9 : 1.0) * stats.drafts)
      << "a GPU's rounding may tip a draw";
}

TEST_P(OwnDrafter, IsRefusedByNameIfItDoesNotFit) {
  const auto expect_refused = [&](const std::string& cause, auto spoil) {
    EngineConfig spoilt = config;
    spoil(*spoilt.speculation.drafter);
    EXPECT_THAT([&] { Engine(tiny.spec, spoilt, nullptr); },
                ThrowsMessage<InvalidArgument>(HasSubstr(cause)));
  };
  expect_refused("vocab_size is 112", [](auto& spec) { spec.vocab_size = 112; });
  expect_refused("token 104", [](auto& spec) { spec.head.tokens = {0, vocab_size}; });
  expect_refused("has 3 layers", [](auto& spec) { spec.fusion.emplace(); });
  expect_refused("hidden_size is 8", [](auto& spec) {
    spec.fusion.emplace();
    spec.hidden_size = 8;
  });
  expect_refused("reads layer 3", [](auto& spec) {
    spec.fusion = {.taps = {1, 3}};
    spec.layers.resize(1);
  });
  tiny.make_recurrent(1);
  expect_refused("recurrent layers", [&](auto& spec) { spec = tiny.spec; });
}

INSTANTIATE_TEST_SUITE_P(Devices, OwnDrafter, each_device(), device_label);

}  // namespace
}  // namespace octavo::engine
