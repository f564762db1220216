// What follows a GEMM's sums: a bias, a gate, a residual, or a rule for logits.

#include <cmath>

#include "ops/gemm_checks.h"

namespace octavo::ops::testing {
namespace {

/// With block FP8, which has a file of its own, these are what Hopper's tiled GEMM takes.
constexpr Encoding tiled_encodings[] = {
    {}, {Scales::rows, Rounding::fixed}, {Scales::rows, Rounding::per_row}};

class Epilogues : public GemmTest {
 protected:
  /// Gates sums that are known exactly.
  void check_activation(Activation activation, int rows, int width, InputFormat format) {
    const Case scope(*this, concat(name_of(activation), " of ", rows, " x ", width, ", rounding ",
                                   name_of(format.rounding)));
    auto sums = random_values(rows * 2 * width, weight_dtype(), 4, 3);
    sums[0] = -1000;  // exp overflows
    sums[2 * width] = 1000;
    std::vector<double> expected(rows * width);
    for (int i = 0; i < rows * width; ++i) {
      const int place = i / width * 2 * width + i % width;
      expected[i] = activate(activation, sums[place]) * sums[place + width];
    }
    const auto [weights, x] = selection(sums, rows, 2 * width);
    Scratch& scratch =
        scratch_for(ops->linear_need(*weights, rows) +
                    ScratchNeed::of_operand(format, activation_dtype(), rows, width));
    const Decoded out =
        decode(ops->gated_linear({x}, *weights, {.activation = activation}, format, scratch));
    if (format.rounding == Rounding::none) {
      EXPECT_TRUE(all_close(out.values, expected, rounding_error(out.dtype) + 1e-5, 1e-6));
    } else {
      EXPECT_TRUE(out.is_rounding_of({expected.begin(), expected.end()}, 1e-4));
    }
  }
};

TEST_P(Epilogues, ActivationsFollowTheirFormulas) {
  for (const Activation activation : all_activations) {
    for (const int width : cases<int>({8, 576, 4104, 16384}, {1, 37})) {
      check_activation(activation, 5, width, {});
    }
  }
}

TEST_P(Epilogues, AGateRoundsItsOutput) {
  for (const auto& [rows, width] : {std::pair(3, 400), {130, 4112}, {2, 33024}}) {
    for (const InputFormat format : input_formats()) {
      check_activation(Activation::silu, rows, width, format);
    }
  }
}

// On a GPU these leave plain elements, scales or partial sums, to which the bias is yet to be
// added.
TEST_P(Epilogues, ABiasIsAddedToEveryKindOfResult) {
  const auto tests =
      cases<GemmCase>({{3, 144, 64}, {5, 48, 4224}, {70, 144, 272}}, {{13, 47, 131}});
  for_each_generation([&] {
    for (GemmCase test : tests) {
      for (const Encoding encoding : main_encodings()) {
        test.encoding = encoding;
        test.has_bias = true;
        check_linear(test);
        check_update(test);
        for (const Activation activation : all_activations) {
          test.activation = activation;
          check_gated(test);
        }
      }
    }
  });
}

TEST_P(Epilogues, AGatedGemmMatchesPlainSums) {
  // Hopper takes its own kernels for shapes that fill it, as the last does whatever its size.
  const auto tests = gpu_cases<GemmCase>({{3, 48, 64}, {130, 144, 272}}, {{17, 14336, 48},
                                                                          {40, 14336, 48},
                                                                          {250, 8400, 48},
                                                                          {500, 14320, 144},
                                                                          {4130, 2064, 48},
                                                                          {2000, 5600, 528}});
  for (GemmCase test : tests) {
    for (const Encoding encoding : tiled_encodings) {
      test.encoding = encoding;
      check_gated(test);
    }
  }
}

TEST_P(Epilogues, AnUpdateReachesTheResidualOnce) {
  // On Hopper the last three add themselves: in whole tiles, with a last wave of halves, and with
  // edge tiles that are mostly outside.
  const auto tests = gpu_cases<GemmCase>({{3, 48, 640}, {130, 144, 272}},
                                         {{4090, 4080, 144}, {4600, 4080, 272}, {8200, 4160, 48}});
  for (GemmCase test : tests) {
    for (const Encoding encoding : tiled_encodings) {
      test.encoding = encoding;
      check_update(test);
    }
  }
}

TEST_P(Epilogues, GemmsThatFillAGpuTakeABiasAndGelu) {
  if (on_cpu()) return;
  for (const Encoding encoding : tiled_encodings) {
    check_update({4090, 4080, 144, encoding, true});
    check_gated({4130, 2064, 48, encoding, true});
    check_gated({4130, 2064, 48, encoding, false, Activation::gelu_tanh});
  }
}

TEST_P(Epilogues, AScratchServesFewerRowsThanItWasMadeFor) {
  for_each_generation([&] {
    for (const Encoding encoding : main_encodings()) {
      for (const int rows : gpu_cases<int>({1, 17}, {64, 65, 300})) {
        for (const int declared : gpu_cases<int>({rows + 1}, {4096})) {
          const GemmCase test = {rows, 48, 1040, encoding, false, Activation::silu, declared};
          check_linear(test);
          check_gated(test);
        }
      }
    }
  });
}

TEST_P(Epilogues, AHintAboutTheNextGemmChangesNothing) {
  for (const Encoding encoding : main_encodings()) {
    const Gemm gemm = prepare({3, 144, 272, encoding}, 144);
    const auto next = Weights{{48, 144}, encoding, weight_dtype()}.make(*maker);
    EXPECT_EQ(multiply(gemm.plain, *gemm.matrix, {.next = next.get()}),
              multiply(gemm.plain, *gemm.matrix))
        << encoding;
  }
}

TEST_P(Epilogues, LogitsAreScaledAndThenCapped) {
  constexpr int vocabulary = 1003;
  for (const int rows : {1, 5, 70}) {
    // From far below the cap, where tanh must keep its digits, to far above it.
    auto sums = random_values(rows * vocabulary, DType::f32, 1);
    for (int i = 0; i < std::ssize(sums); ++i) sums[i] = std::ldexp(sums[i], i % 23 - 10);
    sums = rounded_to(weight_dtype(), sums);
    const auto [weights, x] = selection(sums, rows, vocabulary);
    for (const LogitRule rule : {LogitRule{}, {.factor = 0.3F}, {.cap = 30}, {0.3F, 30}}) {
      std::vector<double> expected(sums.begin(), sums.end());
      for (double& logit : expected) {
        logit *= rule.factor;
        if (rule.cap > 0) logit = rule.cap * std::tanh(logit / rule.cap);
      }
      EXPECT_TRUE(all_close(project(x, *weights, rule), expected, 1e-5, 0))
          << rows << " rows, factor " << rule.factor << ", cap " << rule.cap;
    }
  }
}

TEST_P(Epilogues, LogitsOfWidenedWeightsFollowTheRuleToo) {
  constexpr LogitRule rule = {.factor = 2.5F, .cap = 3};
  for (const int rows : {3, 70}) {
    const Case scope(*this, concat(rows, " rows"));
    const Gemm gemm = prepare({rows, 1003, 144, {Scales::rows}}, 1003);
    const auto sums = project(gemm.plain, *gemm.matrix);
    check_sums(gemm, sums, rounding_error(DType::f32));
    std::vector<double> expected(sums.begin(), sums.end());
    for (double& logit : expected) logit = rule.cap * std::tanh(logit * rule.factor / rule.cap);
    EXPECT_TRUE(all_close(project(gemm.plain, *gemm.matrix, rule), expected, 1e-5, 1e-5));
  }
}

OCTAVO_TEST_ON(Epilogues, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
