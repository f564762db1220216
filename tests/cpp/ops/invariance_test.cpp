// A GPU's batch-invariant GEMMs give a row the same bits, whichever kernel the batch's size
// selects.

#include <algorithm>
#include <utility>
#include <vector>

#include "ops/fixture.h"

namespace octavo::ops::testing {
namespace {

class InvariantGemms : public OpsTest {
 protected:
  static constexpr int depth = 1024;
  static constexpr int most_rows = 2100;

  /// Of the first `rows` of x.
  std::vector<float> multiply(const TensorView& x, int rows, const Matrix& weights, bool is_gated) {
    const Case memory(*this, "");
    Scratch& scratch = scratch_for(ops->linear_need(weights, rows));
    const TensorView own = x.slice(0, 0, rows);
    if (!is_gated) return read(ops->settle(ops->round_and_linear(own, weights, {}, scratch)));
    const Operand input = ops->round(own, weights.input(), scratch);
    return read(ops->gated_linear(input, weights, {}, {}, scratch).elements);
  }

  void expect_same_rows(const TensorView& x, Encoding encoding) {
    const Weights weights{{.rows = 2560, .columns = depth}, encoding, weight_dtype()};
    WeightFormat format = weights.format();
    format.must_be_packed = ops->needs_packed_weights();
    const auto matrix = maker->load(weights.shape, format, weights.source());
    for (const bool is_gated : {false, true}) {
      const std::vector<float> all = multiply(x, most_rows, *matrix, is_gated);
      for (const int rows : {1, 12, 30, 64, 100, 300}) {
        const std::vector<float> some = multiply(x, rows, *matrix, is_gated);
        EXPECT_TRUE(std::equal(some.begin(), some.end(), all.begin()))
            << encoding << (is_gated ? ", gated, " : ", ") << rows << " rows";
      }
    }
  }
};

TEST_P(InvariantGemms, GiveARowTheSameBitsAmongAnyNumber) {
  const TensorView x =
      activations(random_values(most_rows * depth, weight_dtype(), 1), most_rows, depth);
  for_each_generation([&] {
    ops = make_ops(driver().device(), weight_dtype(), stream(), /*batch_invariant=*/true);
    for (const Encoding encoding : all_encodings()) expect_same_rows(x, encoding);
    for (const Encoding encoding : narrow_encodings()) expect_same_rows(x, encoding);
  });
}

// Among many rows the GEMM adds to the residual itself, and the norm takes another kernel.
TEST_P(InvariantGemms, GiveTheResidualAndItsNormTheSameBits) {
  constexpr int width = 2560;
  const TensorView x =
      activations(random_values(most_rows * depth, weight_dtype(), 1), most_rows, depth);
  const std::vector<float> before = random_values(most_rows * width, weight_dtype(), 2);
  const TensorView gains = floats(random_values(width, weight_dtype(), 3));
  ops = make_ops(driver().device(), weight_dtype(), stream(), /*batch_invariant=*/true);
  for (const Encoding encoding : {Encoding{}, Encoding{Scales::rows, Rounding::per_row}}) {
    const Weights weights{{.rows = width, .columns = depth}, encoding, weight_dtype()};
    WeightFormat format = weights.format();
    format.must_be_packed = ops->needs_packed_weights();
    const auto matrix = maker->load(weights.shape, format, weights.source());
    const auto first_rows = [&](int rows, bool may_add) {
      const Case memory(*this, "");
      const TensorView residual =
          activations({before.begin(), before.begin() + std::ptrdiff_t{rows} * width}, rows, width);
      const Result update = ops->round_and_linear(x.slice(0, 0, rows), *matrix,
                                                  {.residual = may_add ? residual : TensorView{}},
                                                  scratch_for(ops->linear_need(*matrix, rows)));
      EXPECT_EQ(!update, may_add && rows == most_rows && !format.must_be_packed);
      const Operand out = blank_operand({}, rows, width);
      ops->norm({.residual = residual, .update = update, .gains = gains}, out);
      return std::pair(read(residual.slice(0, 0, 100)), read(out.elements.slice(0, 0, 100)));
    };
    const auto among_few = first_rows(100, true);
    EXPECT_TRUE(first_rows(most_rows, true) == among_few) << encoding;
    EXPECT_TRUE(first_rows(most_rows, false) == among_few) << encoding;
  }
}

OCTAVO_TEST_ON(InvariantGemms, "cuda");

}  // namespace
}  // namespace octavo::ops::testing
