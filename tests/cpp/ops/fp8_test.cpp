// FP8 weights: their products, and the rounding of the activations that meet them.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "core/codec.h"
#include "core/integer.h"
#include "core/random.h"
#include "ops/fixture.h"

namespace octavo::ops::testing {
namespace {

constexpr Rounding all_roundings[] = {Rounding::none, Rounding::fixed, Rounding::per_row,
                                      Rounding::per_group};
constexpr float input_scale = 0.037F;

enum class Scales : std::uint8_t { rows, blocks, broken_blocks };

struct Fp8Weights {
  int rows;
  int columns;
  std::vector<float> codes;
  Fp8Format format;

  double real(int row, int column) const {
    const auto groups = std::ssize(format.scales) / rows;
    return double{codes[row * columns + column]} *
           format.scales[row * groups + (groups > 1 ? column / group_columns : 0)];
  }
};

/// Their products with inputs of about 1 are about 1.
Fp8Weights random_weights(int rows, int columns, Scales kind, Rounding rounding) {
  const int groups = kind == Scales::rows ? 1 : ceil_div(columns, group_columns);
  Fp8Weights weights{rows,
                     columns,
                     random_values(rows * columns, DType::e4m3, 2, 100),
                     {.rounding = rounding, .input_scale = input_scale}};
  for (int i = 0; i < rows * groups; ++i) {
    const int owner = i / groups / (kind == Scales::blocks ? group_columns : 1);
    weights.format.scales.push_back((0.5F + random_uniform(owner, 7 * (i % groups))) / 100 /
                                    std::sqrt(static_cast<float>(columns)));
  }
  return weights;
}

class Fp8 : public OpsTest {
 protected:
  std::unique_ptr<Matrix> load(const Fp8Weights& weights, int max_rows) {
    std::vector<E4M3> codes(weights.codes.size());
    std::ranges::transform(weights.codes, codes.begin(), E4M3::from);
    const TensorView all = TensorView::dense(codes.data(), DType::e4m3, Device::cpu(),
                                             {weights.rows, weights.columns});
    const TensorView parts[] = {all.slice(0, 0, 1), all.slice(0, 1, weights.rows - 1)};
    auto matrix = ops->load_matrix(parts, weights.format);
    ops->reserve_operands(max_rows);
    return matrix;
  }

  std::vector<float> multiply(const Operand& x, const Matrix& weights, int outputs) {
    const std::int64_t rows = x.shape[0];
    const TensorView out = blank(activation_dtype(), {round_up(rows, row_multiple) + 1, outputs});
    auto values = read(ops->settle(ops->linear(x, weights, out.slice(0, 0, rows))));
    for (const float past : read(out.select(0, out.shape[0] - 1))) EXPECT_TRUE(std::isnan(past));
    return values;
  }

  /// An operand's real values, after checking that it is `exact` with the rounding that it claims.
  std::vector<double> decode(const Operand& x, const std::vector<double>& exact, double slack) {
    const std::int64_t width = x.shape[1];
    const std::int64_t span = x.rounding == Rounding::per_group ? group_columns : width;
    const std::int64_t padded = round_up(x.shape[0], row_multiple);
    const auto scales = download(x.scales, x.scales ? ceil_div(width, span) * padded : 0);
    const auto stored = read(x);
    std::vector<double> real(stored.begin(), stored.end());
    for (std::int64_t row = 0; row < x.shape[0]; ++row) {
      for (std::int64_t begin = row * width; begin < (row + 1) * width; begin += span) {
        const std::int64_t end = std::min(begin + span, (row + 1) * width);
        double scale = x.rounding == Rounding::fixed ? input_scale : 1;
        if (x.scales) scale = scales[begin % width / span * padded + row];
        double peak = 0;
        int wrong = 0;
        for (std::int64_t i = begin; i < end; ++i) {
          peak = std::max(peak, std::abs(exact[i]));
          real[i] *= scale;
          const double limit = x.rounding == Rounding::none ? INFINITY : 448 * scale;
          const double allowed =
              (rounding_error(x.dtype) + slack) * std::abs(exact[i]) + scale * 0x1p-10;
          wrong += !(std::abs(real[i] - std::clamp(exact[i], -limit, limit)) <= allowed);
        }
        EXPECT_EQ(wrong, 0) << "in row " << row;
        if (x.scales) {
          EXPECT_NEAR(448 * scale, peak, (slack + 1e-6) * peak + 1e-15);
        }
      }
    }
    return real;
  }

  void check_product(int rows, const Fp8Weights& weights) {
    SCOPED_TRACE(concat(rows, " x ", weights.columns, " to ", weights.rows, ", rounding ",
                        static_cast<int>(weights.format.rounding), ", ",
                        weights.format.scales.size(), " scales"));
    const int depth = weights.columns;
    const auto matrix = load(weights, rows);
    const auto values = random_values(rows * depth, weight_dtype(), 1);
    const Operand x = ops->round_for(*matrix, tensor(values, activation_dtype(), {rows, depth}));
    const auto real = decode(x, {values.begin(), values.end()}, 1e-6);
    std::vector<double> expected(rows * weights.rows);
    for (int row = 0; row < weights.rows; ++row) {
      for (int k = 0; k < depth; ++k) {
        const double weight = weights.real(row, k);
        for (int i = 0; i < rows; ++i)
          expected[i * weights.rows + row] += real[i * depth + k] * weight;
      }
    }
    // FP8 tensor cores keep short sums, and a result with scales left over is rounded twice.
    double absolute = x.rounding == Rounding::none ? 1e-4 : 2e-2;
    // For many rows, a GPU rounds the real values of widened weights to 16 bits.
    if (!on_cpu() && rows > 64) absolute = std::max(absolute, 4 * rounding_error(weight_dtype()));
    EXPECT_TRUE(all_close(multiply(x, *matrix, weights.rows), expected,
                          2 * rounding_error(activation_dtype()), absolute));
  }

  /// Rows of activations as a product may leave them, and their real values.
  std::pair<Result, std::vector<double>> random_result(int rows, int width) {
    const auto values = random_values(rows * width, activation_dtype(), 3);
    const auto row_scales = random_values(rows, DType::f32, 4);
    const auto column_scales = random_values(width, DType::f32, 5);
    Result result = tensor(values, activation_dtype(), {rows, width});
    result.row_scales = upload(row_scales);
    result.column_scales = upload(column_scales);
    std::vector<double> real(values.begin(), values.end());
    for (int i = 0; i < rows * width; ++i)
      real[i] *= row_scales[i / width] * column_scales[i % width];
    return {result, real};
  }
};

TEST_P(Fp8, ProductsMatchPlainSumsOverTheRoundedInput) {
  struct Size {
    int rows, outputs, depth;
  };
  const auto sizes = cases<Size>({{1, 16, 16},
                                  {1, 384, 1024},
                                  {5, 192, 576},
                                  {16, 256, 640},
                                  {17, 45, 272},
                                  {64, 48, 160},
                                  {67, 45, 400},
                                  {67, 144, 400}},
                                 {{1, 2, 1}, {13, 47, 131}});
  for_each_generation([&] {
    for (const auto [rows, outputs, depth] : sizes) {
      for (const Scales kind : {Scales::rows, Scales::blocks, Scales::broken_blocks}) {
        for (const Rounding rounding : all_roundings) {
          check_product(rows, random_weights(outputs, depth, kind, rounding));
        }
      }
    }
  });
}

TEST_P(Fp8, AProductMayFillAGpu) {
  if (on_cpu()) return;
  for_each_generation([&] {
    check_product(1201, random_weights(1296, 272, Scales::blocks, Rounding::per_group));
    check_product(1201, random_weights(1296, 272, Scales::rows, Rounding::per_row));
    check_product(3, random_weights(34000, 272, Scales::rows, Rounding::per_row));
  });
}

TEST_P(Fp8, AHugeMatrixIsWidenedInSlabs) {
  if (on_cpu()) return;
  constexpr int rows = 65;
  constexpr int depth = 1 << 14;
  constexpr int outputs = 4096 + 24;
  Fp8Format format{.scales = std::vector<float>(outputs)};
  for (int i = 0; i < outputs; ++i) format.scales[i] = 0x1p-14F * static_cast<float>(1 + i % 3);
  const auto matrix = ops->random_matrix(outputs, depth, 100, 0, format);
  ops->reserve_operands(rows);
  const TensorView x =
      tensor(random_values(rows * depth, weight_dtype(), 1), activation_dtype(), {rows, depth});
  const auto expected = multiply(x.slice(0, rows - 1, 1), *matrix, outputs);
  const auto found = multiply(x, *matrix, outputs);
  EXPECT_TRUE(all_close({found.end() - outputs, found.end()}, {expected.begin(), expected.end()},
                        2 * rounding_error(activation_dtype()), 1e-3));
}

TEST_P(Fp8, LongSumsErrLessThanRoundingTheInputDoes) {
  constexpr int rows = 4;
  constexpr int outputs = 32;
  constexpr int depth = 14336;
  const Fp8Weights weights = random_weights(outputs, depth, Scales::rows, Rounding::per_row);
  const auto matrix = load(weights, rows);
  const auto values = random_values(rows * depth, weight_dtype(), 1);
  const Operand x = ops->round_for(*matrix, tensor(values, activation_dtype(), {rows, depth}));
  const auto real = decode(x, {values.begin(), values.end()}, 1e-6);
  const auto found = multiply(x, *matrix, outputs);
  double errors = 0;
  double squares = 0;
  for (int i = 0; i < rows * outputs; ++i) {
    double sum = 0;
    for (int k = 0; k < depth; ++k)
      sum += real[i / outputs * depth + k] * weights.real(i % outputs, k);
    errors += (found[i] - sum) * (found[i] - sum);
    squares += sum * sum;
  }
  EXPECT_LT(std::sqrt(errors / squares), 0.026 / 3) << "rounding to e4m3 errs by 2.6%";
}

TEST_P(Fp8, EveryFiniteCodeIsWidenedExactly) {
  Fp8Weights weights{16, 16, {}, {.scales = std::vector<float>(16, 1)}};
  std::vector<float> identity(256);
  std::vector<float> transposed(256);
  for (int i = 0; i < 256; ++i) {
    const auto value = static_cast<float>(E4M3{static_cast<std::uint8_t>(i)});
    transposed[i % 16 * 16 + i / 16] = weights.codes.emplace_back(std::isnan(value) ? 0 : value);
    identity[i] = i % 17 == 0 ? 1 : 0;
  }
  const TensorView out = blank(DType::f32, {16, 16});
  ops->linear(tensor(identity, activation_dtype(), {16, 16}), *load(weights, 16), out);
  EXPECT_EQ(read(out), transposed);
}

TEST_P(Fp8, TheLargestSumsStayFinite) {
  constexpr int depth = 1024;
  const Fp8Weights weights{16,
                           depth,
                           std::vector<float>(16 * depth, 448),
                           {.scales = std::vector(16, 1.0F / 448), .rounding = Rounding::per_row}};
  const auto matrix = load(weights, 1);
  const TensorView x = tensor(std::vector<float>(depth, 1), activation_dtype(), {1, depth});
  EXPECT_TRUE(all_close(multiply(ops->round_for(*matrix, x), *matrix, 16),
                        std::vector<double>(16, depth), 0.02, 0));
}

TEST_P(Fp8, ARowOfZerosGivesZerosAndNanStaysInItsRow) {
  auto values = random_values(3 * 256, weight_dtype(), 1);
  std::fill_n(values.begin(), 256, 0);
  values[300] = NAN;
  for (const Rounding rounding : all_roundings) {
    const Scales kind = rounding == Rounding::per_group ? Scales::blocks : Scales::rows;
    const auto matrix = load(random_weights(32, 256, kind, rounding), 3);
    const Operand x = ops->round_for(*matrix, tensor(values, activation_dtype(), {3, 256}));
    const auto out = multiply(x, *matrix, 32);
    for (int i = 0; i < 3 * 32; ++i) {
      EXPECT_EQ(std::isnan(out[i]), i / 32 == 1) << i;
      EXPECT_EQ(out[i] == 0, i < 32) << i;
    }
  }
}

TEST_P(Fp8, LoadingGivesEachRowOfWideWeightsItsOwnScale) {
  constexpr int size = 48;
  auto values = random_values(size * size, weight_dtype(), 1);
  std::vector<float> identity(size * size);
  for (int i = 0; i < size * size; ++i) {
    values[i] = std::ldexp(values[i], i / size % 12);
    identity[i] = i % (size + 1) == 0 ? 1 : 0;
  }
  const auto part = TensorView::dense(values.data(), DType::f32, Device::cpu(), {size, size});
  const auto matrix = ops->load_matrix({&part, 1}, Fp8Format{});
  const TensorView out = blank(DType::f32, {size, size});
  ops->linear(tensor(identity, activation_dtype(), {size, size}), *matrix, out);
  const auto found = read(out);
  for (int i = 0; i < size * size; ++i) {
    const double underflow = std::ldexp(1e-5, i / size % 12);
    ASSERT_NEAR(found[i % size * size + i / size], values[i], std::abs(values[i]) / 16 + underflow);
  }
  EXPECT_LT(matrix->bytes(), values.size() * 2);
}

OCTAVO_TEST_ON(Fp8, "cpu", "cuda");

/// The kernels between two products, and the products that do their work.
class Fused : public Fp8 {
 protected:
  struct Product {
    std::unique_ptr<Matrix> weights;
    TensorView plain;  ///< the input before rounding
    Operand x;
    std::vector<double> real_x;
    std::vector<float> real_weights;

    double sum(int row, int output) const {
      const std::int64_t depth = x.shape[1];
      const double* first = &real_x[row * depth];
      return std::inner_product(first, first + depth, &real_weights[output * depth], 0.0);
    }
  };

  /// Without rounding, the weights are 16-bit.
  Product random_product(int rows, int outputs, int depth, Rounding rounding) {
    const auto values = random_values(rows * depth, weight_dtype(), 1);
    const Fp8Weights codes = random_weights(outputs, depth, Scales::rows, rounding);
    std::vector<float> wide(outputs * depth);
    for (int i = 0; i < std::ssize(wide); ++i) wide[i] = codes.real(i / depth, i % depth);
    if (rounding == Rounding::none) wide = rounded_to(weight_dtype(), wide);
    auto weights = rounding == Rounding::none ? matrix(wide, outputs, depth) : load(codes, rows);
    const TensorView plain = tensor(values, activation_dtype(), {rows, depth});
    const Operand x = ops->round_for(*weights, plain);
    return {std::move(weights), plain, x, decode(x, {values.begin(), values.end()}, 1e-6), wide};
  }
};

TEST_P(Fused, NormAndSiluApplyScalesAndRoundTheirOutput) {
  const DType dtype = activation_dtype();
  for (const auto& [rows, width] : {std::pair(3, 400), {130, 4112}, {2, 33024}}) {
    for (const Rounding rounding : all_roundings) {
      SCOPED_TRACE(concat(rows, " x ", width, ", rounding ", static_cast<int>(rounding)));
      const Scales kind = rounding == Rounding::per_group ? Scales::blocks : Scales::rows;
      const auto matrix = load(random_weights(16, width, kind, rounding), rows);
      const Operand out = ops->operand_for(*matrix, blank(dtype, {rows, width}));
      std::vector<double> expected(rows * width);

      const auto [gate_up, real] = random_result(rows, 2 * width);
      for (int i = 0; i < rows * width; ++i) {
        const double* gate = &real[i / width * 2 * width + i % width];
        expected[i] = *gate / (1 + std::exp(-*gate)) * gate[width];
      }
      ops->silu_and_multiply(gate_up, out);
      decode(out, expected, 1e-4);

      const auto [update, added] = random_result(rows, width);
      const auto gains = random_values(width, DType::f32, 6);
      const TensorView residual = tensor(std::vector<float>(rows * width), dtype, {rows, width});
      ops->add_and_norm(residual, update, tensor(gains, DType::f32, {width}), 0, out);
      const auto sums = read(residual);
      EXPECT_TRUE(all_close(sums, added, rounding_error(dtype) + 1e-6, 1e-7));
      for (int first = 0; first < rows * width; first += width) {
        double squares = 0;
        for (int i = first; i < first + width; ++i) squares += double{sums[i]} * sums[i];
        for (int i = 0; i < width; ++i) {
          expected[first + i] = sums[first + i] / std::sqrt(squares / width) * gains[i];
        }
      }
      decode(out, expected, 1e-4);
    }
  }
}

TEST_P(Fused, AGatedProductMatchesPlainSums) {
  const DType dtype = activation_dtype();
  // Hopper takes its own kernel for shapes that fill it, as the last does whatever its size.
  for (const auto& [rows, width, depth] : {std::tuple(3, 48, 64),
                                           {130, 144, 272},
                                           {250, 8400, 48},
                                           {500, 14320, 144},
                                           {4130, 2064, 48},
                                           {2000, 5600, 528}}) {
    for (const Rounding rounding : {Rounding::none, Rounding::fixed, Rounding::per_row}) {
      SCOPED_TRACE(concat(rows, " x ", width, ", rounding ", static_cast<int>(rounding)));
      const Product product = random_product(rows, 2 * width, depth, rounding);
      const TensorView out = blank(dtype, {rows + 1, width});
      ops->gated_linear(product.x, *product.weights, blank(dtype, {rows, 2 * width}),
                        out.slice(0, 0, rows));
      const auto found = read(out);
      // Each factor errs as a product does, and silu's slope is at most 1.1.
      const double absolute = rounding == Rounding::none ? 1e-4 : 2e-2;
      auto wrong = std::count_if(found.begin(), found.end() - width,
                                 [](float value) { return std::isnan(value); });
      for (int i = 0; i < rows * width; i += rows * width < 100'000 ? 1 : 101) {
        const double gate = product.sum(i / width, i % width);
        const double up = product.sum(i / width, width + i % width);
        const double allowed = 4 * rounding_error(dtype) * std::abs(gate * up) +
                               absolute * (std::abs(gate) + 1.1 * std::abs(up) + absolute);
        wrong += !(std::abs(found[i] - gate / (1 + std::exp(-gate)) * up) <= allowed);
      }
      EXPECT_EQ(wrong, 0);
      for (const float past : read(out.select(0, rows))) ASSERT_TRUE(std::isnan(past));
      if (rounding == Rounding::none) continue;

      // As in a decoder, the output is rounded into the room that holds the input.
      const auto down = load(random_weights(16, width, Scales::rows, rounding), rows);
      const Operand rounded = ops->operand_for(*down, out.slice(0, 0, rows));
      ops->gated_linear(ops->round_for(*product.weights, product.plain), *product.weights,
                        blank(dtype, {rows, 2 * width}), rounded);
      decode(rounded, {found.begin(), found.end()}, 3 * rounding_error(DType::bf16));
    }
  }
}

TEST_P(Fused, AnUpdateReachesTheResidualOnce) {
  const DType dtype = activation_dtype();
  // On Hopper the last three add themselves: in whole tiles, with a last wave of halves, and with
  // edge tiles that are mostly outside.
  for (const auto& [rows, width, depth] : {std::tuple(3, 48, 640),
                                           {130, 144, 272},
                                           {4090, 4080, 144},
                                           {4600, 4080, 272},
                                           {8200, 4160, 48}}) {
    for (const Rounding rounding : {Rounding::none, Rounding::fixed, Rounding::per_row}) {
      SCOPED_TRACE(concat(rows, " x ", width, ", rounding ", static_cast<int>(rounding)));
      const Product product = random_product(rows, width, depth, rounding);
      const auto before = random_values((rows + 1) * width, dtype, 7);
      const TensorView room = tensor(before, dtype, {rows + 1, width});
      const TensorView residual = room.slice(0, 0, rows);
      const TensorView out = blank(dtype, {rows, width});
      const auto alone = multiply(product.x, *product.weights, width);
      ops->add_and_norm(residual, ops->linear_update(product.x, *product.weights, out, residual),
                        tensor(std::vector<float>(width, 1), DType::f32, {width}), 0, out);
      const auto after = read(room);

      const double relative = 2 * rounding_error(dtype);
      const double absolute = rounding == Rounding::none ? 1e-4 : 2e-2;
      int wrong = 0;
      for (int i = 0; i < rows * width; ++i) {
        const double allowed = relative * (std::abs(before[i]) + 2 * std::abs(alone[i])) + 1e-4;
        wrong += !(std::abs(after[i] - before[i] - alone[i]) <= allowed);
        if (rows * width > 100'000 && i % 101 != 0) continue;
        const double sum = product.sum(i / width, i % width);
        wrong += !(std::abs(alone[i] - sum) <= relative * std::abs(sum) + absolute);
      }
      EXPECT_EQ(wrong, 0);
      EXPECT_TRUE(std::equal(before.end() - width, before.end(), after.end() - width));
    }
  }
}

OCTAVO_TEST_ON(Fused, "cuda");

}  // namespace
}  // namespace octavo::ops::testing
