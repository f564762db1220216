#include "ops/gemm_checks.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace octavo::ops::testing {
namespace {

/// Up to here, a GPU scales the sums of widened weights; beyond, the weights themselves.
constexpr int max_streamed_rows = 64;

std::string describe(const char* op, const GemmCase& test) {
  return concat(op, " of ", test.rows, " x ", test.depth, " to ", test.outputs, ", ", test.encoding,
                test.has_bias ? ", bias" : "",
                test.declared_rows > 0 ? concat(", scratch for ", test.declared_rows) : "");
}

}  // namespace

const char* name_of(Activation activation) {
  return activation == Activation::silu ? "silu" : "gelu_tanh";
}

double activate(Activation activation, double x) {
  if (activation == Activation::silu) return x / (1 + std::exp(-x));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

Spots GemmTest::choose_spots(std::int64_t rows, std::int64_t columns, std::int64_t depth,
                             std::int64_t column_weights) const {
  const std::int64_t budget = on_cpu() ? 50'000'000 : 500'000'000;  // multiplications
  constexpr std::int64_t weight_cost = 16;
  Spots spots = {.rows = rows, .columns = columns};
  if (weight_cost * columns * column_weights > budget) spots.column_stride = 13;
  // Primes, so that the lattice meets every place in a tile.
  for (const int stride : {1, 3, 7, 17, 37, 101}) {
    spots.row_stride = stride;
    if (rows * columns * depth <= budget * stride * spots.column_stride) break;
  }
  return spots;
}

double GemmTest::sum_error(Encoding encoding, Rounding rounding, bool is_tiled) const {
  if (rounding != Rounding::none) return 2e-2;        // FP8 tensor cores keep short sums
  if (on_cpu() && encoding.is_narrow()) return 3e-4;  // it rounds their input to 16-bit integers
  // A GPU rounds the real values of integer weights to 16 bits, and for many rows, those of all.
  const bool rounds_weights =
      !on_cpu() && (encoding.is_integer() || (is_tiled && encoding.scales != Scales::none));
  return rounds_weights ? 4 * rounding_error(weight_dtype()) : 1e-4;
}

GemmTest::Gemm GemmTest::prepare(const GemmCase& test, int weight_rows) {
  const Weights weights = {{weight_rows, test.depth}, test.encoding, weight_dtype()};
  auto matrix = weights.make(*maker);
  const InputFormat format = matrix->input();
  EXPECT_TRUE(format.rounding == test.encoding.rounding || format.rounding == Rounding::none);
  EXPECT_TRUE(format.rounding != Rounding::fixed || format.fixed_scale == input_scale);
  const ScratchNeed need = ops->linear_need(*matrix, std::max(test.rows, test.declared_rows));

  const auto values = random_values(std::int64_t{test.rows} * test.depth, weight_dtype(), 1);
  const TensorView plain = activations(values, test.rows, test.depth);
  Decoded x = decode(ops->round(plain, format, scratch_for(need)));
  EXPECT_TRUE(x.rounding == format.rounding);
  EXPECT_TRUE(x.is_rounding_of(values, 1e-6));

  auto bias = random_values(test.has_bias ? weight_rows : 0, DType::f32, 8);
  const Epilogue epilogue = {.bias = floats(bias), .activation = test.activation};
  return {weights, std::move(matrix), need, plain, std::move(x), std::move(bias), epilogue};
}

std::vector<float> GemmTest::multiply(const TensorView& x, const Matrix& weights,
                                      const Epilogue& epilogue, int declared_rows) {
  Scratch& scratch =
      scratch_for(ops->linear_need(weights, std::max<std::int64_t>(x.shape[0], declared_rows)));
  const Result result =
      ops->linear(ops->round(x, weights.input(), scratch), weights, epilogue, scratch);
  EXPECT_TRUE(result.is_settled() || !on_cpu());
  return read(ops->settle(result));
}

std::vector<float> GemmTest::project(const TensorView& x, const Matrix& weights,
                                     const LogitRule& rule) {
  const std::int64_t rows = x.shape[0];
  const TensorView out = blank(DType::f32, {rows + 1, weights.shape().rows});
  ops->project(x, weights, rule, out.slice(0, 0, rows),
               scratch_for({.temporary = ops->linear_need(weights, rows).temporary}));
  EXPECT_TRUE(std::ranges::all_of(read(out.select(0, rows)), [](float past) {
    return std::isnan(past);
  })) << "it wrote past the last row";
  return read(out.slice(0, 0, rows));
}

void GemmTest::check_sums(const Gemm& gemm, const std::vector<float>& found, double relative) {
  const Decoded& x = gemm.x;
  const std::int64_t width = gemm.weights.shape.rows;
  ASSERT_EQ(std::ssize(found), x.rows * width);
  const Spots spots = choose_spots(x.rows, width, x.width, x.width);
  const double absolute = sum_error(gemm.weights.encoding, x.rounding, x.rows > max_streamed_rows);
  Mismatches wrong(concat("the sums of ", gemm.matrix->kind(), " weights"));
#pragma omp parallel for schedule(dynamic, 16) if (x.rows * width * x.width > parallel_elements)
  for (std::int64_t column = 0; column < width; ++column) {
    if (!spots.has_column(column)) continue;
    const std::vector<double> weights = gemm.weights.real_row(0, column);
    for (std::int64_t row = 0; row < x.rows; ++row) {
      if (!spots.has(row, column)) continue;
      const double sum = x.dot(row, weights);
      const double value = gemm.bias.empty() ? sum : sum + gemm.bias[column];
      // A sum may be rounded before it gets its bias.
      const double size = std::abs(value) + (gemm.bias.empty() ? 0 : std::abs(sum));
      wrong.check(row, column, found[row * width + column], value, relative * size + absolute);
    }
  }
#pragma omp parallel for if (x.rows * width > parallel_elements)
  for (std::int64_t row = 0; row < x.rows; ++row) {
    wrong.check_finite(row, &found[row * width], width);
  }
  EXPECT_TRUE(wrong.are_none());
}

void GemmTest::check_linear(const GemmCase& test) {
  const Case scope(*this, describe("linear", test));
  const Gemm gemm = prepare(test, test.outputs);
  // A result with scales left over is rounded twice.
  const int roundings = test.encoding.scales == Scales::none ? 1 : 2;
  check_sums(gemm, multiply(gemm.plain, *gemm.matrix, gemm.epilogue, test.declared_rows),
             roundings * rounding_error(activation_dtype()));
}

void GemmTest::check_update(const GemmCase& test) {
  const Case scope(*this, describe("update", test));
  const std::int64_t rows = test.rows;
  const std::int64_t width = test.outputs;
  const double relative = 2 * rounding_error(activation_dtype());
  const Gemm gemm = prepare(test, test.outputs);
  const auto alone = multiply(gemm.plain, *gemm.matrix, gemm.epilogue);
  check_sums(gemm, alone, relative);

  const auto before = random_values((rows + 1) * width, activation_dtype(), 7);
  const TensorView room = activations(before, rows + 1, width);
  Epilogue epilogue = gemm.epilogue;
  epilogue.residual = room.slice(0, 0, rows);
  Scratch& scratch = scratch_for(gemm.need);
  const Operand x = ops->round(gemm.plain, gemm.matrix->input(), scratch);
  const Result update = ops->linear(x, *gemm.matrix, epilogue, scratch);
  ops->norm({.residual = epilogue.residual,
             .update = update,
             .gains = floats(std::vector<float>(width, 1))},
            blank_operand({}, rows, width));
  const auto after = read(room);

  Mismatches wrong(update ? "the residual" : "the residual, to which the GEMM added itself");
#pragma omp parallel for if (rows * width > parallel_elements)
  for (std::int64_t row = 0; row <= rows; ++row) {
    for (std::int64_t column = 0, i = row * width; column < width; ++column, ++i) {
      if (row == rows) {
        wrong.check(row, column, after[i], before[i], 0);
        continue;
      }
      const double size = std::abs(alone[i]) + (test.has_bias ? std::abs(gemm.bias[column]) : 0);
      wrong.check(row, column, after[i], double{before[i]} + alone[i],
                  relative * (std::abs(before[i]) + 2 * size) + 1e-4);
    }
  }
  EXPECT_TRUE(wrong.are_none());
}

void GemmTest::check_gating(const Gating& gating, const Spots& spots, Mismatches& wrong) const {
  const Decoded& x = gating.x;
  const Decoded& out = gating.out;
  const double rounding = rounding_error(activation_dtype());
  const double slope = gating.activation == Activation::silu ? 1.1 : 1.13;  // at most
  std::vector<char> has_nan(x.rows);
#pragma omp parallel for if (x.rows * out.width > parallel_elements)
  for (std::int64_t row = 0; row < x.rows; ++row) {
    has_nan[row] = static_cast<char>(x.has_nan(row));
    if (has_nan[row]) continue;
    wrong.check_finite(out.first_row + row, out.row(row), out.width);
    out.check_scales(row, wrong);
  }
#pragma omp parallel for schedule(dynamic, 16) if (x.rows * out.width * x.width > parallel_elements)
  for (std::int64_t column = 0; column < out.width; ++column) {
    if (!spots.has_column(column)) continue;
    const auto gate_weights = gating.weights.real_row(gating.expert, column);
    const auto up_weights = gating.weights.real_row(gating.expert, out.width + column);
    for (std::int64_t row = 0; row < x.rows; ++row) {
      if (has_nan[row] || !spots.has(out.first_row + row, column)) continue;
      double gate = x.dot(row, gate_weights);
      double up = x.dot(row, up_weights);
      double error = gating.sum_error;
      if (!gating.bias.empty()) {  // a sum may be rounded before it gets its bias
        error += rounding * std::max(std::abs(gate), std::abs(up));
        gate += gating.bias[column];
        up += gating.bias[out.width + column];
      }
      const double value = activate(gating.activation, gate) * up;
      double allowed = 4 * rounding * std::abs(gate * up) +
                       error * (std::abs(gate) + slope * std::abs(up) + error);
      if (out.rounding != Rounding::none) {  // which may go by way of BF16
        const double relative = rounding_error(DType::e4m3) + 3 * rounding_error(DType::bf16);
        allowed += relative * (std::abs(value) + allowed) + out.scale(row, column) * 0x1p-10;
      }
      const bool saturates = out.rounding == Rounding::fixed;
      wrong.check(out.first_row + row, column, out.row(row)[column],
                  saturates ? out.saturate(row, column, value) : value, allowed);
    }
  }
}

void GemmTest::check_gated(const GemmCase& test) {
  const Case scope(*this, describe(name_of(test.activation), test));
  const Gemm gemm = prepare(test, 2 * test.outputs);
  const Spots spots = choose_spots(test.rows, test.outputs, 2 * test.depth, 2 * test.depth);
  std::vector<float> plain_out;
  for (const InputFormat format : input_formats()) {
    if (format.rounding != Rounding::none && test.outputs % 16 != 0) continue;
    const Case inner(*this, concat("the output's rounding is ", name_of(format.rounding)));
    Scratch& scratch = scratch_for(
        gemm.need + ScratchNeed::of_operand(format, activation_dtype(), test.rows, test.outputs));
    const Operand x = ops->round(gemm.plain, gemm.matrix->input(), scratch);
    const Decoded out = decode(ops->gated_linear(x, *gemm.matrix, gemm.epilogue, format, scratch));
    ASSERT_TRUE(out.rounding == format.rounding);
    ASSERT_EQ(std::pair(out.rows, out.width), std::pair(gemm.x.rows, spots.columns));

    Mismatches wrong(concat("the gated output of ", gemm.matrix->kind(), " weights"));
    check_gating(
        {.weights = gemm.weights,
         .bias = gemm.bias,
         .activation = test.activation,
         .x = gemm.x,
         .out = out,
         .sum_error = sum_error(test.encoding, gemm.x.rounding, test.rows > max_streamed_rows)},
        spots, wrong);
    EXPECT_TRUE(wrong.are_none());
    // With the rounding that a model would use, all elements are compared with the plain ones.
    if (format.rounding == Rounding::none) {
      plain_out = out.values;
    } else if (format.rounding == gemm.x.rounding) {
      EXPECT_TRUE(out.is_rounding_of(plain_out, 3 * rounding_error(DType::bf16)));
    }
  }
}

}  // namespace octavo::ops::testing
