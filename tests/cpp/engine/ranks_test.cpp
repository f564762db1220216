// A sharded model in the engine. On a GPU, the ranks share it.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/check.h"
#include "engine/tiny_model.h"

namespace octavo::engine {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Submission ask(RequestId id, int prompt_length, int max_tokens) {
  return {id,
          random_tokens(prompt_length, id),
          {.seed = id, .max_tokens = max_tokens, .logprobs = 2, .prompt_logprobs = 0}};
}

EngineConfig sharded(Device device, int size, DType cache_dtype = DType::f16) {
  EngineConfig config = tiny_config(device, cache_dtype);
  config.tensor_parallel_size = size;
  config.ranks_share_gpu = true;
  return config;
}

class RanksOn : public OnDevice {};

TEST_P(RanksOn, TheyScoreAPromptAsOneRankDoes) {
  for (const int num_kv_heads : {4, 2, 1}) {
    const TinyModel model(num_kv_heads);
    const auto scores = [&](int size) {
      Engine engine(model.spec, sharded(device, size), &model.checkpoint);
      Answers answers = generate(engine, {ask(0, 60, 1)});
      std::vector<float> logprobs;
      for (const Logprobs& each : answers[0].prompt_logprobs) logprobs.push_back(each.logprob);
      return logprobs;
    };
    const std::vector<float> expected = scores(1);
    ASSERT_EQ(expected.size(), 59);
    for (const int size : {2, 4}) {
      EXPECT_THAT(
          scores(size),
          testing::Pointwise(testing::FloatNear(device.is_cuda() ? 2e-2F : 2e-3F), expected));
    }
  }
}

TEST_P(RanksOn, GraphsChangeNoBit) {
  const auto answer = [&](bool enforce_eager) {
    EngineConfig config = sharded(device, 2, DType::e4m3);
    config.max_num_batched_tokens = 24;
    config.enforce_eager = enforce_eager;
    Engine engine(tiny.spec, config, &tiny.checkpoint);
    return generate(engine, {ask(0, 60, 30)})[0];
  };
  expect_identical(answer(false), answer(true));
}

TEST_P(RanksOn, EachHoldsOnlyItsShare) {
  const Engine one(tiny.spec, sharded(device, 1), &tiny.checkpoint);
  const Engine two(tiny.spec, sharded(device, 2), &tiny.checkpoint);
  const Engine four(tiny.spec, sharded(device, 4), &tiny.checkpoint);
  EXPECT_EQ(two.info().cache_bytes, one.info().cache_bytes);
  EXPECT_EQ(four.info().cache_bytes, 2 * one.info().cache_bytes) << "each KV head is held twice";
  const auto weights = [&](int rank, int size) {
    return model::survey_weights(tiny.spec, {rank, size}, &tiny.checkpoint);
  };
  const std::size_t norms = sizeof(float) * (TinyModel::num_layers * 2 * (64 + 32) + 64);
  EXPECT_EQ(weights(0, 2) + weights(1, 2), weights(0, 1) + norms) << "only norms are repeated";
}

TEST_P(RanksOn, ClippedValuesCountOnceForEachKvHead) {
  const auto clipped = [&](int size) {
    EngineConfig config = sharded(device, size, DType::e4m3);
    config.cache_formats[0].v_scales = {1e-9F, 1e-9F};
    Engine engine(tiny.spec, config, &tiny.checkpoint);
    generate(engine, {ask(0, 10, 1)});
    return engine.saturated()[0][1];
  };
  for (const int size : {1, 2, 4}) EXPECT_EQ(clipped(size), 10 * 2 * TinyModel::head_dim);
}

TEST_P(RanksOn, AbortsAndClosingInTheMiddleOfStepsHangNobody) {
  EngineConfig config = sharded(device, 2);
  config.max_num_batched_tokens = 16;
  for (int round = 0; round < 5; ++round) {
    Engine engine(tiny.spec, config, &tiny.checkpoint);
    for (RequestId id = 0; id < 10; ++id) {
      engine.add({ask(id, 200, 50)});
      std::this_thread::sleep_for(std::chrono::microseconds(100 * id));
      engine.abort({&id, 1});
      await(engine, 1);
    }
    EXPECT_EQ(generate(engine, {ask(10, 20, 5)})[10].tokens.size(), 5);
    engine.add({ask(11, 200, 50)});
  }
}

TEST_P(RanksOn, AFailureToLoadOnOneRankIsTheEnginesFailure) {
  tiny.quantize();
  tiny.bytes("1.down").back() = std::byte{0xff};  // in the last rank's columns
  EXPECT_THAT([&] { Engine(tiny.spec, sharded(device, 2), &tiny.checkpoint); },
              ThrowsMessage<InvalidArgument>(HasSubstr("1.down holds NaN")));
}

TEST_P(RanksOn, LoadingCanBeInterrupted) {
  struct Interrupt {};
  EXPECT_THROW(Engine(tiny.spec, sharded(device, 4), nullptr, [] { throw Interrupt{}; }),
               Interrupt);
}

TEST_P(RanksOn, APrefixFromTheHostGivesTheBitsOfOneOnTheDevice) {
  EngineConfig config = sharded(device, 2, DType::e4m3);
  config.num_pages = 8;
  config.kv_offloading_size = 0.01;
  Engine engine(tiny.spec, config, &tiny.checkpoint);
  const auto answer = [&](RequestId id, int length) {
    Submission submission = ask(id, length, 5);
    submission.params.prompt_logprobs.reset();
    return generate(engine, {submission})[id];
  };
  answer(0, 100);
  const Answer from_device = answer(0, 100);
  answer(1, 120);
  expect_identical(answer(0, 100), from_device);
  EXPECT_EQ(engine.stats().prefix_hits, 96);
  EXPECT_EQ(engine.stats().host_hits, 96);
}

INSTANTIATE_TEST_SUITE_P(Devices, RanksOn, each_device(), device_label);

TEST(Ranks, OnTheCpuNeitherChunksNorPreemptionChangeABit) {
  const TinyModel tiny;
  EngineConfig config = sharded(Device::cpu(), 4, DType::e4m3);
  Engine alone(tiny.spec, config, &tiny.checkpoint);
  config.max_num_batched_tokens = 7;
  config.num_pages = 8;
  Engine crowded(tiny.spec, config, &tiny.checkpoint);
  const std::vector submissions = {ask(0, 40, 40), ask(1, 30, 40), ask(2, 17, 40)};
  Answers answers = generate(crowded, submissions);
  EXPECT_GT(crowded.stats().preemptions, 0);
  for (const Submission& each : submissions) {
    expect_identical(answers[each.id], generate(alone, {each})[each.id]);
  }
}

/// Sums nothing, and fails on one rank after a while.
class FaultyGroup final : public device::Group {
 public:
  FaultyGroup(int size, int victim, int sums) : Group(size), victim_(victim), sums_left_(sums) {}

 private:
  void sum(int rank, std::span<const TensorView> /*terms*/, Stream /*stream*/) override {
    require<DeviceError>(rank != victim_ || sums_left_-- > 0, "the link is down");
    meet();
  }

  int victim_;
  int sums_left_;
};

TEST(Ranks, ARankThatFailsTakesTheEngineDownAndIsNamed) {
  const TinyModel tiny;
  for (const int victim : {0, 1, 3}) {
    for (const int sums : {0, 3, 20}) {
      EngineConfig config = sharded(Device::cpu(), 4);
      config.make_group = [&] { return std::make_unique<FaultyGroup>(4, victim, sums); };
      Engine engine(tiny.spec, config, &tiny.checkpoint);
      const std::string who = victim == 0 ? "" : concat("rank ", victim, ": ");
      EXPECT_THAT([&] { generate(engine, {ask(0, 20, 50)}); },
                  ThrowsMessage<Error>(HasSubstr(concat("failure: ", who, "the link is down"))));
    }
  }
}

}  // namespace
}  // namespace octavo::engine
