// FP8 weights: their GEMMs, and the rounding of the activations that meet them.

#include <algorithm>
#include <cmath>

#include "core/codec.h"
#include "ops/gemm_checks.h"

namespace octavo::ops::testing {
namespace {

class Fp8 : public GemmTest {
 protected:
  TensorView identity(int size) {
    std::vector<float> values(size * size);
    for (int i = 0; i < size; ++i) values[i * size + i] = 1;
    return activations(values, size, size);
  }
};

TEST_P(Fp8, GemmsMatchPlainSumsOverTheRoundedInput) {
  const auto tests = cases<GemmCase>({{1, 16, 16},
                                      {1, 384, 1024},
                                      {5, 192, 576},
                                      {16, 256, 640},
                                      {17, 45, 272},
                                      {64, 48, 160},
                                      {67, 45, 400},
                                      {67, 144, 400}},
                                     {{1, 2, 1}, {13, 47, 131}});
  for_each_generation([&] {
    for (GemmCase test : tests) {
      for (const Encoding encoding : all_encodings()) {
        test.encoding = encoding;
        check_linear(test);
      }
    }
  });
}

TEST_P(Fp8, AGemmMayFillAGpu) {
  if (on_cpu()) return;
  for_each_generation([&] {
    check_linear({1201, 1296, 272, block_fp8});
    check_linear({1201, 1296, 272, {Scales::rows, Rounding::per_row}});
    check_linear({3, 34000, 272, {Scales::rows, Rounding::per_row}});
  });
}

TEST_P(Fp8, AHugeMatrixIsWidenedInSlabs) {
  if (on_cpu()) return;
  constexpr int rows = 65;
  constexpr int depth = 1 << 14;
  constexpr int outputs = 4096 + 24;
  WeightFormat format = {DType::e4m3, std::vector<float>(outputs)};
  for (int i = 0; i < outputs; ++i) format.scales[i] = 0x1p-14F * static_cast<float>(1 + i % 3);
  const auto weights = maker->random({outputs, depth}, format, 100, 0);
  const auto x = random_values(rows * depth, weight_dtype(), 1);
  const auto expected = multiply(activations({x.end() - depth, x.end()}, 1, depth), *weights);
  const auto found = multiply(activations(x, rows, depth), *weights);
  EXPECT_TRUE(all_close({found.end() - outputs, found.end()}, {expected.begin(), expected.end()},
                        2 * rounding_error(activation_dtype()), 1e-3));
}

TEST_P(Fp8, LongSumsErrLessThanRoundingTheInputDoes) {
  constexpr int rows = 4;
  constexpr int outputs = 32;
  for (const Encoding encoding : {Encoding{Scales::rows, Rounding::per_row}, block_fp8}) {
    const Gemm gemm = prepare({rows, outputs, 14336, encoding}, outputs);
    const auto found = multiply(gemm.plain, *gemm.matrix);
    double errors = 0;
    double squares = 0;
    for (int column = 0; column < outputs; ++column) {
      const auto weights = gemm.weights.real_row(0, column);
      for (int row = 0; row < rows; ++row) {
        const double sum = gemm.x.dot(row, weights);
        errors += std::pow(found[row * outputs + column] - sum, 2);
        squares += sum * sum;
      }
    }
    EXPECT_LT(std::sqrt(errors / squares), 0.026 / 3)
        << encoding << ": rounding to e4m3 errs by 2.6%";
  }
}

TEST_P(Fp8, EveryFiniteCodeIsWidenedExactly) {
  std::vector<float> codes;
  std::vector<float> transposed(256);
  for (int i = 0; i < 256; ++i) {
    const auto value = static_cast<float>(E4M3{static_cast<std::uint8_t>(i)});
    transposed[i % 16 * 16 + i / 16] = codes.emplace_back(std::isnan(value) ? 0 : value);
  }
  const auto weights = matrix(codes, 16, 16, WeightFormat{DType::e4m3, std::vector<float>(16, 1)});
  EXPECT_EQ(project(identity(16), *weights), transposed);
}

TEST_P(Fp8, TheLargestSumsStayFinite) {
  constexpr int depth = 1024;
  const WeightFormat by_row = {DType::e4m3, std::vector(16, 1.0F / 448), 1, {Rounding::per_row}};
  const WeightFormat by_block = {
      DType::e4m3, std::vector(8, 1.0F / 448), group_columns, {Rounding::per_group}};
  for (const WeightFormat& format : {by_row, by_block}) {
    const auto weights = matrix(std::vector<float>(16 * depth, 448), 16, depth, format);
    EXPECT_TRUE(all_close(multiply(activations(std::vector<float>(depth, 1), 1, depth), *weights),
                          std::vector<double>(16, depth), 0.02, 0));
  }
}

TEST_P(Fp8, ARowOfZerosGivesZerosAndNanStaysInItsRow) {
  auto values = random_values(3 * 256, weight_dtype(), 1);
  std::fill_n(values.begin(), 256, 0);
  values[300] = NAN;
  for (const Encoding encoding : main_encodings()) {
    const auto weights = Weights{{32, 256}, encoding, weight_dtype()}.make(*maker);
    const auto out = multiply(activations(values, 3, 256), *weights);
    for (int i = 0; i < 3 * 32; ++i) {
      EXPECT_EQ(std::isnan(out[i]), i / 32 == 1) << encoding << ", element " << i;
      EXPECT_EQ(out[i] == 0, i < 32) << encoding << ", element " << i;
    }
  }
}

TEST_P(Fp8, LoadingGivesEachRowOfWideWeightsItsOwnScale) {
  constexpr int size = 96;
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    auto values = rounded_to(dtype, random_values(size * size, weight_dtype(), 1));
    for (int i = 0; i < size * size; ++i) values[i] = std::ldexp(values[i], i / size % 12);
    const auto read_rows = [&](std::int64_t first, std::int64_t count, void* target) {
      convert(&values[first * size], DType::f32, target, dtype, count * size);
    };
    const auto weights = maker->load({size, size}, {DType::e4m3}, {dtype, read_rows});
    const auto found = project(identity(size), *weights);
    for (int i = 0; i < size * size; ++i) {
      const double underflow = std::ldexp(1e-5, i / size % 12);
      ASSERT_NEAR(found[i % size * size + i / size], values[i],
                  std::abs(values[i]) / 16 + underflow)
          << "from " << dtype;
    }
    EXPECT_LT(weights->bytes(), values.size() * 2);
  }
}

OCTAVO_TEST_ON(Fp8, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
