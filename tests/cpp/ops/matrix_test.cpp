// Weight matrices: loading, embedding and 16-bit GEMMs.

#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <numeric>

#include "ops/gemm_checks.h"

namespace octavo::ops::testing {
namespace {

class Matrices : public GemmTest {
 protected:
  std::vector<float> read_matrix(const Matrix& table, float factor = 1) {
    std::vector<std::int32_t> tokens(table.shape().rows);
    std::iota(tokens.begin(), tokens.end(), 0);
    const TensorView out = blank(activation_dtype(), {table.shape().rows, table.shape().columns});
    ops->embed(table, indices(tokens), factor, out);
    return read(out);
  }
};

TEST_P(Matrices, LinearMatchesPlainSums) {
  const auto tests = cases<GemmCase>(
      {{1, 8, 8}, {1, 960, 576}, {16, 200, 1536}, {77, 136, 72}, {300, 72, 1024}, {0, 64, 64}},
      {{1, 1, 1}, {5, 33, 31}, {13, 47, 65}, {3, 17, 4099}});
  for (const GemmCase& test : tests) check_linear(test);
}

// On Hopper, a block then takes several tiles, or goes round its ring several times.
TEST_P(Matrices, LinearStreamsTallAndWideMatrices) {
  for (const GemmCase& test : {GemmCase{3, 34000, 72}, {33, 136, 8200}, {64, 8, 4104}}) {
    check_linear(test);
  }
}

TEST_P(Matrices, LinearTakesEveryRowCount) {
  for (int rows = 1; rows <= 26; ++rows) check_linear({rows, 40, 48});
}

TEST_P(Matrices, ProjectWritesFloatLogitsForAnyVocabulary) {
  for (const GemmCase& test :
       {GemmCase{1, 1003, 64}, {7, 13, 136}, {20, 4099, 32}, {70, 1003, 64}}) {
    const Case scope(*this, concat(test.rows, " x ", test.depth, " to ", test.outputs));
    const Gemm gemm = prepare(test, test.outputs);
    check_sums(gemm, project(gemm.plain, *gemm.matrix), rounding_error(DType::f32));
  }
}

TEST_P(Matrices, NanStaysInItsRow) {
  auto x = random_values(3 * 40, weight_dtype(), 1);
  x[40] = NAN;
  const auto weights = matrix(random_values(24 * 40, weight_dtype(), 2), 24, 40);
  const auto values = multiply(activations(x, 3, 40), *weights);
  for (int i = 0; i < 3 * 24; ++i) EXPECT_EQ(std::isnan(values[i]), i / 24 == 1) << i;
}

TEST_P(Matrices, EmbedCopiesRows) {
  const std::vector<std::int32_t> tokens = {100, 0, 31, 32, 100, 63};
  for (const int columns : cases<int>({8, 576}, {1, 37})) {
    const auto values = random_values(101 * columns, weight_dtype(), 3);
    std::vector<float> expected;
    for (const int token : tokens) {
      expected.insert(expected.end(), values.begin() + token * columns,
                      values.begin() + (token + 1) * columns);
    }
    const auto table = matrix(values, 101, columns);
    const TensorView out = blank(activation_dtype(), {6, columns});
    ops->embed(*table, indices(tokens), 1, out);
    EXPECT_EQ(read(out), expected);
    EXPECT_GE(table->bytes(), values.size() * 2);
  }
}

TEST_P(Matrices, EmbedAppliesItsFactor) {
  constexpr float factor = 33.94F;
  const auto values = random_values(37 * 72, weight_dtype(), 3);
  std::vector<double> expected(values.begin(), values.end());
  for (double& value : expected) value *= factor;
  EXPECT_TRUE(all_close(read_matrix(*matrix(values, 37, 72), factor), expected,
                        rounding_error(activation_dtype()) + 1e-7, 0));
}

TEST_P(Matrices, LoadReadsEachRowOnceInShortRuns) {
  constexpr MatrixShape shape = {.rows = 1000, .columns = 4096, .experts = 5};
  constexpr std::int64_t row_bytes = 2 * shape.columns;
  std::vector<std::atomic<int>> reads(shape.stacked_rows());
  const auto read_rows = [&](std::int64_t first, std::int64_t count, void* target) {
    EXPECT_LE(count * row_bytes, 16 << 20);
    for (std::int64_t row = first; row < first + count; ++row) ++reads.at(row);
    std::fill_n(static_cast<char*>(target), count * row_bytes, 0);
  };
  const auto stack = maker->load(shape, {weight_dtype()}, {weight_dtype(), read_rows});
  EXPECT_EQ(std::count(reads.begin(), reads.end(), 1), shape.stacked_rows());
  EXPECT_GE(stack->bytes(), shape.stacked_rows() * row_bytes);
  EXPECT_EQ(stack->shape().experts, shape.experts);
}

TEST_P(Matrices, WhatASourceThrowsReachesTheCaller) {
  constexpr MatrixShape shape = {.rows = 3000, .columns = 2048};
  const ThreadCount threads(3);
  maker = make_matrix_maker(driver().device(), weight_dtype());
  for (const DType dtype : {weight_dtype(), DType::e4m3}) {
    for (const std::int64_t bad_row : {0, 2999}) {
      const auto read_rows = [&](std::int64_t first, std::int64_t count, void* target) {
        require<OutOfMemory>(bad_row < first || bad_row >= first + count, "a bad row");
        std::fill_n(static_cast<char*>(target), 2 * count * shape.columns, 0);
      };
      EXPECT_THAT(
          [&] {
            maker->load(shape, {dtype}, {weight_dtype(), read_rows});
          },
          ::testing::ThrowsMessage<OutOfMemory>(::testing::StrEq("a bad row")));
    }
  }
  check_linear({3, 40, 48});  // the maker still works
}

TEST_P(Matrices, AMatrixOutlivesItsMaker) {
  const auto values = random_values(64 * 24, weight_dtype(), 3);
  const auto table = matrix(values, 64, 24);
  maker.reset();
  EXPECT_EQ(read_matrix(*table), values);
}

TEST_P(Matrices, RandomMatrixFollowsItsFormula) {
  const auto table = maker->random({67, 40}, {weight_dtype()}, 0.02F, 9);
  EXPECT_EQ(read_matrix(*table), random_values(67 * 40, weight_dtype(), 9, 0.02F));
}

OCTAVO_TEST_ON(Matrices, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
