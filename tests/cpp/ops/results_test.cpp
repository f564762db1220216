// The ops that finish what a GPU's GEMM left undone, and round their output for the next one.

#include <cmath>

#include "core/codec.h"
#include "core/random.h"
#include "ops/fixture.h"
#include "ops/mismatches.h"

namespace octavo::ops::testing {
namespace {

/// The parts of a `Result`.
struct Form {
  bool is_blank = false;
  bool has_row_scales = false;
  bool has_column_scales = false;
  int splits = 0;
  bool has_bias = false;
  int top_k = 0;  ///< of its mixture
};

struct Pending {
  Result result;
  std::vector<double> values;
  double absolute = 1e-7;  ///< the error of adding up its parts in float32
};

class Results : public OpsTest {
 protected:
  /// Calls `check` with each form of result, in three sizes.
  void for_each_result(bool with_mixtures, const std::function<void(const Pending&)>& check) {
    const auto forms = gpu_cases<Form>(
        {{}}, {{.has_column_scales = true},
               {.has_row_scales = true, .has_column_scales = true},
               {.has_row_scales = true, .has_column_scales = true, .has_bias = true},
               {.has_bias = true},
               {.splits = 2},
               {.splits = 3, .has_bias = true},
               {.splits = Result::max_splits},
               {.is_blank = true, .top_k = 1},
               {.is_blank = true, .top_k = max_top_k},
               {.has_row_scales = true, .has_column_scales = true, .top_k = 3},
               {.splits = 2, .has_bias = true, .top_k = 8}});
    for (const auto& [rows, width] : {std::pair(3, 400), {130, 4112}, {2, 33024}}) {
      for (std::size_t i = 0; i < forms.size(); ++i) {
        if (forms[i].top_k > 0 && !with_mixtures) continue;
        const Case scope(*this, concat(rows, " x ", width, ", form ", i));
        check(random_result(forms[i], rows, width));
      }
    }
  }

 private:
  Pending random_result(const Form& form, int rows, int width) {
    const int count = rows * width;
    Pending pending = {.result = {blank_operand({}, rows, width).elements, form.is_blank},
                       .values = std::vector<double>(count)};
    Result& result = pending.result;
    std::vector<double>& values = pending.values;
    if (form.splits > 0) {
      const auto partials = random_values(form.splits * count, DType::f32, 2);
      result.partials = upload(partials);
      result.splits = form.splits;
      for (int i = 0; i < form.splits * count; ++i) values[i % count] += partials[i];
    } else if (!form.is_blank) {
      const auto elements = random_values(count, activation_dtype(), 3);
      result.elements = activations(elements, rows, width);
      values.assign(elements.begin(), elements.end());
    }
    const auto row_scales = random_values(rows, DType::f32, 4);
    const auto column_scales = random_values(width, DType::f32, 5);
    const auto bias = random_values(width, DType::f32, 6);
    if (form.has_row_scales) result.row_scales = upload(row_scales);
    if (form.has_column_scales) result.column_scales = upload(column_scales);
    if (form.has_bias) result.bias = upload(bias);
    for (int i = 0; i < count; ++i) {
      if (form.has_row_scales) values[i] *= row_scales[i / width];
      if (form.has_column_scales) values[i] *= column_scales[i % width];
      if (form.has_bias) values[i] += bias[i % width];
    }
    if (form.top_k > 0) add_mixture(form.top_k, rows, width, pending);
    if (form.splits > 0 || form.has_bias || form.top_k > 0) pending.absolute = 4e-6;
    return pending;
  }

  /// Row 1 is padding.
  void add_mixture(int top_k, int rows, int width, Pending& pending) {
    constexpr int sorted_rows = 37;
    const auto outputs = random_values(sorted_rows * width, activation_dtype(), 7);
    const auto weights = random_values(rows * top_k, DType::f32, 8, 0.3F);
    std::vector<std::int32_t> places(rows * top_k, -1);
    for (int choice = 0; choice < rows * top_k; ++choice) {
      if (choice / top_k == 1) continue;
      places[choice] = static_cast<std::int32_t>(random_bits(9, choice) % sorted_rows);
      double* values = &pending.values[choice / top_k * width];
      const float* output = &outputs[places[choice] * width];
      for (int i = 0; i < width; ++i) values[i] += double{weights[choice]} * output[i];
    }
    pending.result.mixture = {.outputs = activations(outputs, sorted_rows, width).data,
                              .rows = upload(places),
                              .weights = upload(weights),
                              .top_k = top_k};
  }
};

TEST_P(Results, SettleIntoTheirElements) {
  for_each_result(true, [&](const Pending& pending) {
    const TensorView settled = ops->settle(pending.result);
    EXPECT_EQ(settled.data, pending.result.elements.data);
    EXPECT_TRUE(all_close(read(settled), pending.values, rounding_error(settled.dtype) + 1e-6,
                          pending.absolute));
  });
}

TEST_P(Results, NormFinishesThemAndRoundsItsOutput) {
  for_each_result(true, [&](const Pending& pending) {
    const std::int64_t rows = pending.result.elements.shape[0];
    const std::int64_t width = pending.result.elements.shape[1];
    const auto gains = random_values(width, DType::f32, 6);
    for (const InputFormat format : input_formats()) {
      const TensorView residual = activations(std::vector<float>(rows * width), rows, width);
      const Operand out = blank_operand(format, rows, width);
      constexpr float epsilon = 1e-12F;  // for the padding row
      ops->norm({.residual = residual,
                 .update = pending.result,
                 .gains = floats(gains),
                 .epsilon = epsilon},
                out);
      const auto sums = read(residual);
      EXPECT_TRUE(
          all_close(sums, pending.values, rounding_error(residual.dtype) + 1e-6, pending.absolute));
      const auto normed = rms_norm(sums, gains, epsilon);
      EXPECT_TRUE(decode(out).is_rounding_of({normed.begin(), normed.end()}, 1e-4));
    }
  });
}

TEST_P(Results, NormMayKeepItsOutputPlainToo) {
  for (const auto& [rows, width] : {std::pair(3, 400), {3, 5120}, {600, 400}}) {
    for (const InputFormat format : input_formats()) {
      if (format.rounding == Rounding::none) continue;
      for (const bool is_sandwich : {false, true}) {
        const auto gains = random_values(width, DType::f32, 6);
        const auto values = random_values(rows * width, activation_dtype(), 10);
        const Norm norm = {.residual = activations(values, rows, width),
                           .update = {activations(values, rows, width)},
                           .gains = floats(gains),
                           .epsilon = 0.01F,
                           .update_gains = is_sandwich ? floats(gains) : TensorView{}};
        Operand out = blank_operand(format, rows, width);
        out.plain = blank_operand({}, rows, width).elements;
        ops->norm(norm, out);
        const auto normed = rms_norm(read(norm.residual), gains, norm.epsilon);
        EXPECT_TRUE(decode(out).is_rounding_of({normed.begin(), normed.end()}, 1e-4));
        EXPECT_TRUE(decode({out.plain}).is_rounding_of({normed.begin(), normed.end()}, 1e-4));
      }
    }
  }
}

// As after a GEMM that has added itself to the residual.
TEST_P(Results, MayBeAbsentFromANormOfManyRows) {
  for (const auto& [rows, width] : gpu_cases<std::pair<int, int>>(
           {{600, 400}}, {{513, 8}, {515, 4112}, {513, 32768}, {513, 32776}})) {
    const Case scope(*this, concat(rows, " x ", width));
    const auto gains = random_values(width, DType::f32, 6);
    const auto values = random_values(rows * width, activation_dtype(), 10);
    const Norm norm = {
        .residual = activations(values, rows, width), .gains = floats(gains), .epsilon = 0.01F};
    const auto exact = rms_norm(values, gains, norm.epsilon);
    const std::vector<float> normed(exact.begin(), exact.end());
    for (const InputFormat format : input_formats()) {
      Operand out = blank_operand(format, rows, width);
      if (format.rounding != Rounding::none && width < 8192)
        out.plain = blank_operand({}, rows, width).elements;
      ops->norm(norm, out);
      EXPECT_TRUE(decode(out).is_rounding_of(normed, 1e-4));
      EXPECT_TRUE(!out.plain || decode({out.plain}).is_rounding_of(normed, 1e-4));
    }
    EXPECT_EQ(read(norm.residual), values);
  }
}

// A GPU does all of this in one kernel, or rounds the update before its norm and after.
TEST_P(Results, MayGetANormOfTheirOwnBeforeTheyAreAdded) {
  constexpr float epsilon = 0.01F;
  int variant = 0;
  for (const InputFormat format : input_formats()) {
    for_each_result(true, [&](const Pending& pending) {
      const std::int64_t rows = pending.result.elements.shape[0];
      const std::int64_t width = pending.result.elements.shape[1];
      const auto start = random_values(rows * width, activation_dtype(), 10);
      const auto update_gains = random_values(width, DType::f32, 11);
      const auto gains = random_values(++variant % 5 == 0 ? 0 : width, DType::f32, 12);
      const Norm norm = {.residual = activations(start, rows, width),
                         .update = pending.result,
                         .factor = 0.75F,
                         .gains = floats(gains),
                         .epsilon = epsilon,
                         .update_gains = floats(update_gains),
                         .residual_factor = variant % 2 == 0 ? 1 : 0.5F};
      const Operand out = blank_operand(format, rows, width);
      ops->norm(norm, out);

      const auto sums = read(norm.residual);
      const auto update =
          rms_norm({pending.values.begin(), pending.values.end()}, update_gains, epsilon);
      const double rounding = rounding_error(activation_dtype());
      Mismatches wrong("the residual");
      for (std::int64_t i = 0; i < rows * width; ++i) {
        const double added = norm.factor * update[i];
        const double sum = norm.residual_factor * start[i] + added;
        // The update's own absolute error grows by at most its gain / √epsilon, which is under 50.
        wrong.check(i / width, i % width, sums[i], sum,
                    (3 * rounding + 1e-5) * std::abs(added) + 2 * rounding * std::abs(sum) +
                        50 * pending.absolute);
      }
      EXPECT_TRUE(wrong.are_none());
      const auto normed = gains.empty() ? std::vector<double>(sums.begin(), sums.end())
                                        : rms_norm(sums, gains, epsilon);
      EXPECT_TRUE(decode(out).is_rounding_of({normed.begin(), normed.end()}, 1e-4));
    });
  }
}

TEST_P(Results, NormWithoutResidualOrGainsOnlyScalesAndRoundsThem) {
  constexpr float factor = 0.5F;
  for (const InputFormat format : input_formats()) {
    for_each_result(true, [&](const Pending& pending) {
      const TensorView& elements = pending.result.elements;
      std::vector<float> expected(pending.values.begin(), pending.values.end());
      for (float& value : expected) {
        value *= factor;
        // Among FP16's subnormal numbers, rounding's error is not relative.
        if (elements.dtype == DType::f16 && std::abs(value) < 0x1p-14F)
          value = static_cast<float>(Float16::from(value));
      }
      const Operand out = blank_operand(format, elements.shape[0], elements.shape[1]);
      ops->norm({.update = pending.result, .factor = factor}, out);
      // The sum may first be rounded as a residual would be.
      const double slack = 1.1 * rounding_error(elements.dtype) + 1e-4;
      EXPECT_TRUE(decode(out).is_rounding_of(expected, slack));
    });
  }
}

TEST_P(Results, GiveTheMeanSquaresOfQueriesAndKeys) {
  constexpr float factor = 0.3F;
  for_each_result(false, [&](const Pending& pending) {
    const std::int64_t rows = pending.result.elements.shape[0];
    const auto width = static_cast<int>(pending.result.elements.shape[1]);
    const int k_width = width / 80 * 16;
    const int q_width = width - 2 * k_width;
    std::vector<double> expected(rows * mean_square_columns);
    for (std::int64_t row = 0; row < rows; ++row) {
      for (int i = 0; i < q_width + k_width; ++i) {
        const double value = pending.values[row * width + i];
        expected[row * mean_square_columns + (i < q_width ? 0 : 1)] +=
            factor * value * value / (i < q_width ? q_width : k_width);
      }
    }
    const TensorView out = blank(DType::f32, {rows, mean_square_columns});
    ops->mean_squares(pending.result, q_width, k_width, factor, out);
    EXPECT_TRUE(all_close(read(out), expected, 2e-5, 0));
  });
}

OCTAVO_TEST_ON(Results, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
