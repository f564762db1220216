// What only the CPU promises: bits that depend on a row alone, and a choice of instruction set.

#include <gmock/gmock.h>

#include <cstdlib>
#include <optional>

#include "octavo/error.h"
#include "ops/fixture.h"

namespace octavo::ops::testing {
namespace {

class Bits : public OpsTest {
 protected:
  /// Takes rows through a norm and a gated feed-forward layer, `chunk` rows at a time.
  std::vector<float> feed_forward(int threads, int chunk, bool is_fp8) {
    constexpr int rows = 230;
    constexpr int width = 1001;
    constexpr int inner = 75;
    const auto cpu = cpu_ops_with(threads);
    const auto format = [&](int scales) {
      return is_fp8 ? std::optional(Fp8Format{std::vector(scales, 0.7F)}) : std::nullopt;
    };
    const auto up = cpu->random_matrix(2 * inner, width, 0.05F, 1, format(2 * inner * 8));
    const auto down = cpu->random_matrix(width, inner, 0.1F, 2, format(width));
    const TensorView x =
        tensor(random_values(rows * width, DType::f32, 3), DType::f32, {rows, width});
    const TensorView y =
        tensor(random_values(rows * width, DType::f32, 4), DType::f32, {rows, width});
    const TensorView weight = tensor(random_values(width, DType::f32, 5), DType::f32, {width});
    const TensorView gate_up = blank(DType::f32, {rows, 2 * inner});
    const TensorView hidden = blank(DType::f32, {rows, inner});
    for (int first = 0; first < rows; first += chunk) {
      const auto part = [&](const TensorView& all) {
        return all.slice(0, first, std::min(chunk, rows - first));
      };
      cpu->add_and_norm(part(x), part(y), weight, 1e-5F, part(y));
      cpu->linear(part(y), *up, part(gate_up));
      cpu->silu_and_multiply(part(gate_up), part(hidden));
      cpu->linear(part(hidden), *down, part(y));
    }
    return read(y);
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
