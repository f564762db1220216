// The ops that work on each row alone, but for rotation and sampling.

#include <algorithm>

#include "ops/fixture.h"

namespace octavo::ops::testing {
namespace {

enum class Update : std::uint8_t { absent, separate, in_place };

struct NormCase {
  int rows = 5;
  int width = 576;
  Update update = Update::separate;
  float deviation = 1;
  bool has_residual = true;
  bool has_gains = true;
  float factor = 1;
};

class Rows : public OpsTest {
 protected:
  std::vector<int> widths() const { return cases<int>({8, 576, 4104, 16384}, {1, 37}); }

  void check_norm(const NormCase& test) {
    const int rows = test.rows;
    const int width = test.width;
    const Case scope(*this, concat(rows, " x ", width, " of about ", test.deviation, ", update ",
                                   static_cast<int>(test.update), " times ", test.factor,
                                   test.has_residual ? "" : ", no residual",
                                   test.has_gains ? "" : ", no gains"));
    constexpr float epsilon = 1e-5F;
    const DType dtype = activation_dtype();
    const bool has_update = test.update != Update::absent;
    const auto start =
        random_values(rows * width, dtype, 1, test.has_residual ? test.deviation : 0);
    const auto added = random_values(rows * width, dtype, 2, has_update ? test.deviation : 0);
    const auto gains = random_values(test.has_gains ? width : 0, DType::f32, 3);
    std::vector<double> sums(rows * width);
    for (int i = 0; i < rows * width; ++i) sums[i] = start[i] + double{test.factor} * added[i];

    const TensorView residual = test.has_residual ? activations(start, rows, width) : TensorView{};
    const TensorView update = has_update ? activations(added, rows, width) : TensorView{};
    const Operand out =
        test.update == Update::in_place ? Operand{update} : blank_operand({}, rows, width);
    ops->norm({.residual = residual,
               .update = {update},
               .factor = test.factor,
               .gains = floats(gains),
               .epsilon = epsilon},
              out);
    const double absolute = test.factor == 1 ? 1e-7 : 2e-7;  // a scaled update is rounded too
    if (test.has_residual) {
      EXPECT_TRUE(all_close(read(residual), sums, rounding_error(dtype), absolute));
    }
    if (test.has_gains) {
      // The sum may be rounded before it is normed, which also moves the norm.
      EXPECT_TRUE(all_close(read(out.elements),
                            rms_norm({sums.begin(), sums.end()}, gains, epsilon),
                            3 * rounding_error(dtype) + 1e-5, 1e-6));
    } else {
      EXPECT_TRUE(all_close(read(out.elements), sums, rounding_error(dtype), absolute));
    }
    if (test.update == Update::separate && test.has_residual) {
      EXPECT_EQ(read(update), added);
    }
  }
};

TEST_P(Rows, NormAddsItsUpdate) {
  for (const Update update : {Update::absent, Update::separate, Update::in_place}) {
    for (const int width : widths()) check_norm({.width = width, .update = update});
  }
}

TEST_P(Rows, NormTakesAFactorAndGoesWithoutResidualOrGains) {
  for (const int width : widths()) {
    for (const Update update : {Update::absent, Update::separate, Update::in_place}) {
      for (const int options : {0, 1, 2, 3, 4, 5, 6, 7}) {
        const NormCase test = {.width = width,
                               .update = update,
                               .has_residual = (options & 1) != 0,
                               .has_gains = (options & 2) != 0,
                               .factor = (options & 4) != 0 ? 0.22F : 1};
        if (test.has_residual || update != Update::absent) check_norm(test);
      }
    }
  }
}

TEST_P(Rows, NormTakesRowsBelowEpsilonAndSquaresPastFloat16) {
  for (const float deviation : {0.0F, 1e-3F, 3000.0F}) {
    check_norm({.rows = 130, .deviation = deviation});
  }
}

TEST_P(Rows, AreRoundedToEveryFormat) {
  for (const auto& [rows, width] : {std::pair(3, 400), {64, 14336}, {600, 4112}, {2, 33024}}) {
    const Case scope(*this, concat(rows, " x ", width));
    auto values = random_values(rows * width, activation_dtype(), 4);
    for (int row = 0; row < rows; ++row) {  // so that every place in an octet has a row's peak
      values[(row + 1) * width - 1 - row % 8] = row % 3 == 0 ? -6 : 7;
    }
    const TensorView x = activations(values, rows, width);
    for (const InputFormat format : input_formats()) {
      Scratch& scratch =
          scratch_for(ScratchNeed::of_operand(format, activation_dtype(), rows, width));
      EXPECT_TRUE(decode(ops->round(x, format, scratch)).is_rounding_of(values, 1e-6));
    }
  }
}

TEST_P(Rows, GatherRows) {
  const std::vector<std::int32_t> chosen = {6, 0, -1, 6, 3, -70000};
  for (const int width : widths()) {
    const auto values = random_values(7 * width, activation_dtype(), 5);
    std::vector<float> expected;
    for (const int index : chosen) {
      const int row = std::max(index, 0);
      expected.insert(expected.end(), values.begin() + row * width,
                      values.begin() + (row + 1) * width);
    }
    const TensorView out = blank(activation_dtype(), {6, width});
    ops->gather_rows(tensor(values, activation_dtype(), {7, width}), indices(chosen), out);
    EXPECT_EQ(read(out), expected);
  }
}

TEST_P(Rows, ZeroRowsWriteNothing) {
  const std::vector<float> ones(64, 1);
  const TensorView untouched = tensor(ones, activation_dtype(), {4, 16});
  const TensorView none = untouched.slice(0, 0, 0);
  const TensorView no_indices = indices(std::vector<std::int32_t>{});
  const TensorView no_logits = blank(DType::f32, {0, 16});
  const auto table = matrix(std::vector<float>(16 * 16, 1), 16, 16);
  ops->embed(*table, no_indices, 1, none);
  ops->norm({.residual = none, .update = {none}, .gains = blank(DType::f32, {16})}, {none});
  ops->mean_squares({none}, 8, 8, 1, blank(DType::f32, {0, mean_square_columns}));
  Scratch& scratch = scratch_for(ops->linear_need(*table, 0));
  EXPECT_EQ(ops->gated_linear({none}, *table, {}, {}, scratch).rows(), 0);
  ops->project(none, *table, {.cap = 30}, no_logits, scratch);
  ops->gather_rows(untouched, no_indices, none);
  ops->sample(no_logits, no_logits, nullptr, nullptr);
  EXPECT_EQ(read(untouched), ones);
}

OCTAVO_TEST_ON(Rows, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
