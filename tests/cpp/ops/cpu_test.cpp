// What only the CPU promises: bits that depend on a row alone, and a choice of instruction set.

#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <optional>

#include "octavo/error.h"
#include "ops/experts_checks.h"

namespace octavo::ops::testing {
namespace {

class Bits : public ExpertsTest {
 protected:
  /// Takes rows through a norm and a gated feed-forward layer, `chunk` rows at a time.
  std::vector<float> feed_forward(int threads, int chunk, bool is_fp8) {
    constexpr int rows = 230;
    constexpr int width = 1001;
    constexpr int inner = 75;
    const auto cpu = cpu_ops_with(threads);
    const auto format = [&](int scales) {
      return is_fp8 ? WeightFormat{DType::e4m3, std::vector(scales, 0.7F)}
                    : WeightFormat{weight_dtype()};
    };
    const auto up = maker->random({2 * inner, width}, format(2 * inner * 8), 0.05F, 1);
    const auto down = maker->random({width, inner}, format(width), 0.1F, 2);
    const TensorView x = activations(random_values(rows * width, DType::f32, 3), rows, width);
    const TensorView y = activations(random_values(rows * width, DType::f32, 4), rows, width);
    const TensorView gains = floats(random_values(width, DType::f32, 5));
    const Epilogue epilogue = {.bias = floats(random_values(2 * inner, DType::f32, 6))};
    std::vector<float> out;
    for (int first = 0; first < rows; first += chunk) {
      const auto part = [&](const TensorView& all) {
        return all.slice(0, first, std::min(chunk, rows - first));
      };
      const Case scope(*this, concat("from row ", first));
      Scratch& scratch = scratch_for(cpu->linear_need(*up, chunk) + cpu->linear_need(*down, chunk));
      cpu->norm({.residual = part(x), .update = {part(y)}, .gains = gains, .epsilon = 1e-5F},
                {part(y)});
      const Operand hidden = cpu->gated_linear({part(y)}, *up, epilogue, {}, scratch);
      std::ranges::copy(read(cpu->linear(hidden, *down, {}, scratch).elements),
                        std::back_inserter(out));
    }
    return out;
  }

  /// Takes a batch through a layer's experts, `chunk` tokens at a time.
  std::vector<float> mix_in_chunks(const Layer& layer, const Batch& batch, int threads, int chunk) {
    const auto cpu = cpu_ops_with(threads);
    const Experts experts = experts_of(layer);
    const TensorView x = activations(batch.x, batch.tokens, layer.shape.hidden);
    std::vector<float> out;
    for (int first = 0; first < batch.tokens; first += chunk) {
      const Case scope(*this, concat("from token ", first));
      Scratch& scratch = scratch_for(cpu->experts_need(experts, chunk));
      cpu->run_step([&] {
        const TensorView part = x.slice(0, first, std::min(chunk, batch.tokens - first));
        const Routing routing = cpu->route(experts, {part}, scratch);
        const Operand gated =
            cpu->grouped_gated_linear(experts, routing, Activation::gelu_tanh, scratch);
        const Result result = cpu->grouped_linear(gated, experts, routing, {}, scratch);
        std::ranges::copy(read(result.elements), std::back_inserter(out));
      });
    }
    return out;
  }
};

TEST_P(Bits, DependOnNeitherChunksNorThreads) {
  for (const bool is_fp8 : {false, true}) {
    const auto alone = feed_forward(1, 1, is_fp8);
    for (const int chunk : {2, 5, 16, 37, 230}) {
      EXPECT_TRUE(feed_forward(1, chunk, is_fp8) == alone) << chunk;
    }
    for (const int chunk : {23, 230}) EXPECT_TRUE(feed_forward(3, chunk, is_fp8) == alone) << chunk;
  }
}

TEST_P(Bits, OfAMixtureDependOnNeitherChunksNorThreads) {
  for (const Encoding encoding : {Encoding{}, block_fp8}) {
    const Layer layer = make_layer({7, 301, 139}, {.top_k = 3, .renormalizes = true}, encoding);
    Batch batch = {.tokens = 130};
    batch.x = random_values(batch.tokens * layer.shape.hidden, DType::f32, 1);
    const auto alone = mix_in_chunks(layer, batch, 1, 1);
    for (const auto& [threads, chunk] : {std::pair(1, 5), {1, 130}, {2, 37}, {3, 9}, {3, 130}}) {
      EXPECT_TRUE(mix_in_chunks(layer, batch, threads, chunk) == alone)
          << encoding << ", chunks of " << chunk << " on " << threads;
    }
  }
}

TEST_P(Bits, OfAMixtureAreThoseOfDenseLayersSummedInTheOrderOfChoice) {
  constexpr MixtureShape shape = {9, 77, 45};
  const Layer layer = make_layer(shape, {.top_k = 6}, {});
  const Batch batch = random_batch(layer, 1);
  Routing routing;
  Choices choices;
  ASSERT_NO_FATAL_FAILURE(
      route(layer, batch, scratch_for(ops->experts_need(experts_of(layer), 1)), routing, choices));
  ASSERT_FALSE(std::ranges::is_sorted(choices.experts));

  const auto one_expert = [&](const Weights& stack, int expert) {
    const auto read_rows = [&](std::int64_t first, std::int64_t count, void* target) {
      stack.source().read(expert * stack.shape.rows + first, count, target);
    };
    return maker->load({stack.shape.rows, stack.shape.columns}, stack.format(),
                       {weight_dtype(), read_rows});
  };
  const TensorView total = activations(std::vector<float>(shape.hidden), 1, shape.hidden);
  for (int k = 0; k < routing.top_k; ++k) {
    const auto up = one_expert(layer.gate_up, choices.experts[k]);
    const auto down = one_expert(layer.down, choices.experts[k]);
    Scratch& scratch = scratch_for(ops->linear_need(*up, 1) + ops->linear_need(*down, 1));
    const Operand gated = ops->gated_linear({activations(batch.x, 1, shape.hidden)}, *up,
                                            {.activation = Activation::gelu_tanh}, {}, scratch);
    const Result update = ops->linear(gated, *down, {}, scratch);
    ops->norm({.residual = total, .update = update, .factor = choices.weights[k]},
              {update.elements});
  }
  EXPECT_EQ(mix_in_chunks(layer, batch, 1, 1), read(total));
}

TEST_P(Bits, OfASampleDependOnNeitherNeighboursNorThreads) {
  constexpr int rows = 9;
  constexpr int size = 5003;
  const TensorView logits =
      tensor(random_values(rows * size, DType::f32, 1, 2), DType::f32, {rows, size});
  const TensorView scratch = blank(DType::f32, {rows, size});
  const std::vector<SampleRule> rules(rows, {.temperature = 1, .top_p = 0.9F, .top_logprobs = 0});
  std::vector<Sample> together(rows);
  cpu_ops_with(3)->sample(logits, scratch, rules.data(), together.data());
  for (int row = 0; row < rows; ++row) {
    Sample alone = {};
    ops->sample(logits.slice(0, row, 1), scratch.slice(0, 0, 1), rules.data(), &alone);
    EXPECT_EQ(alone.token, together[row].token);
    EXPECT_EQ(alone.logprob, together[row].logprob);
  }
}

OCTAVO_TEST_ON(Bits, "cpu");

class InstructionSet : public ::testing::Test {
 protected:
  static constexpr const char* variable = "OCTAVO_CPU_ISA";

  void SetUp() override {
    if (const char* value = std::getenv(variable)) before_ = value;
  }
  void TearDown() override { before_ ? setenv(variable, before_->c_str(), 1) : unsetenv(variable); }

 private:
  std::optional<std::string> before_;
};

TEST_F(InstructionSet, EachIsRunOrRefusedByName) {
  for (const std::string name : {"baseline", "avx2", "avx512", "avx512_bf16"}) {
    setenv(variable, name.c_str(), 1);
    try {
      EXPECT_EQ(make_cpu_ops(DType::bf16)->name(), "cpu " + name);
    } catch (const DeviceError& error) {
      EXPECT_NE(name, "baseline");
      EXPECT_THAT(error.what(), ::testing::HasSubstr("OCTAVO_CPU_ISA is " + name));
    }
  }
}

TEST_F(InstructionSet, AnUnknownOneIsRefused) {
  setenv(variable, "sse9", 1);
  EXPECT_THAT(
      [] { make_cpu_ops(DType::bf16); },
      ::testing::ThrowsMessage<InvalidArgument>(::testing::HasSubstr("'sse9', but it must be")));
}

}  // namespace
}  // namespace octavo::ops::testing
