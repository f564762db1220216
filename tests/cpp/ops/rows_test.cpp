// The ops that work on each row alone, but for rotation and sampling.

#include <cmath>

#include "ops/fixture.h"

namespace octavo::ops::testing {
namespace {

enum class Update : std::uint8_t { absent, separate, in_place };

class Rows : public OpsTest {
 protected:
  std::vector<int> widths() const { return cases<int>({8, 576, 4104, 16384}, {1, 37}); }

  void check_norm(int rows, int width, Update kind, float deviation) {
    SCOPED_TRACE(::testing::Message() << rows << " x " << width << " of about " << deviation);
    constexpr float epsilon = 1e-5F;
    const DType dtype = activation_dtype();
    const auto start = random_values(rows * width, dtype, 1, deviation);
    const auto added =
        random_values(rows * width, dtype, 2, kind == Update::absent ? 0 : deviation);
    const auto weight = random_values(width, DType::f32, 3);

    std::vector<double> sums(rows * width);
    std::vector<double> normed(rows * width);
    for (int first = 0; first < rows * width; first += width) {
      double squares = 0;
      for (int i = first; i < first + width; ++i) {
        sums[i] = double{start[i]} + added[i];
        squares += sums[i] * sums[i];
      }
      for (int i = 0; i < width; ++i) {
        normed[first + i] = sums[first + i] / std::sqrt(squares / width + epsilon) * weight[i];
      }
    }

    const TensorView residual = tensor(start, dtype, {rows, width});
    const TensorView update =
        kind == Update::absent ? TensorView{} : tensor(added, dtype, {rows, width});
    const TensorView out = kind == Update::in_place ? update : blank(dtype, {rows, width});
    ops->add_and_norm(residual, update, tensor(weight, DType::f32, {width}), epsilon, out);
    EXPECT_TRUE(all_close(read(residual), sums, rounding_error(dtype), 1e-7));
    // The sum may be rounded before it is normed, which also moves the norm.
    EXPECT_TRUE(all_close(read(out), normed, 3 * rounding_error(dtype) + 1e-5, 1e-6));
  }
};

TEST_P(Rows, AddAndNorm) {
  for (const Update kind : {Update::absent, Update::separate, Update::in_place}) {
    for (const int width : widths()) check_norm(5, width, kind, 1);
  }
}

TEST_P(Rows, NormTakesRowsBelowEpsilonAndSquaresPastFloat16) {
  for (const float deviation : {0.0F, 1e-3F, 3000.0F}) {
    check_norm(130, 576, Update::separate, deviation);
  }
}

TEST_P(Rows, SiluAndMultiply) {
  constexpr int rows = 5;
  const DType dtype = activation_dtype();
  for (const int width : widths()) {
    auto values = random_values(rows * 2 * width, dtype, 4, 3);
    values[0] = -1000;  // exp overflows
    values[2 * width] = 1000;
    std::vector<double> expected(rows * width);
    for (int i = 0; i < rows * width; ++i) {
      const int place = i / width * 2 * width + i % width;
      const double gate = values[place];
      expected[i] = gate / (1 + std::exp(-gate)) * values[place + width];
    }
    const TensorView out = blank(dtype, {rows, width});
    ops->silu_and_multiply(tensor(values, dtype, {rows, 2 * width}), out);
    EXPECT_TRUE(all_close(read(out), expected, rounding_error(dtype) + 1e-5, 1e-6)) << width;
  }
}

TEST_P(Rows, GatherRows) {
  const std::vector<std::int32_t> chosen = {6, 0, 6, 3};
  for (const int width : widths()) {
    const auto values = random_values(7 * width, activation_dtype(), 5);
    std::vector<float> expected;
    for (const int row : chosen) {
      expected.insert(expected.end(), values.begin() + row * width,
                      values.begin() + (row + 1) * width);
    }
    const TensorView out = blank(activation_dtype(), {4, width});
    ops->gather_rows(tensor(values, activation_dtype(), {7, width}), indices(chosen), out);
    EXPECT_EQ(read(out), expected);
  }
}

TEST_P(Rows, PlaceholdersTakeThePreviousSamples) {
  std::vector<Sample> previous(3);
  previous[0].token = 41;
  previous[1].token = Sample::failed;
  previous[2].token = 43;
  std::vector<std::int32_t> tokens;
  std::vector<std::int32_t> expected;
  for (int i = 0; i < 300; ++i) {
    tokens.insert(tokens.end(), {placeholder(2), i, placeholder(0), placeholder(1)});
    expected.insert(expected.end(), {43, i, 41, 0});
  }
  const TensorView view = indices(tokens);
  ops->fill_placeholders(view, upload(previous));
  EXPECT_EQ(download(view.as<std::int32_t>(), view.elements()), expected);
}

TEST_P(Rows, ZeroRowsWriteNothing) {
  const std::vector<float> ones(64, 1);
  const TensorView untouched = tensor(ones, activation_dtype(), {4, 16});
  const TensorView none = untouched.slice(0, 0, 0);
  const TensorView no_indices = indices(std::vector<std::int32_t>{});
  const TensorView no_logits = blank(DType::f32, {0, 16});
  const auto table = matrix(ones, 4, 16);
  ops->fill_placeholders(no_indices, nullptr);
  ops->embed(*table, no_indices, none);
  ops->add_and_norm(none, none, blank(DType::f32, {16}), 1e-5F, none);
  ops->silu_and_multiply(blank(activation_dtype(), {0, 32}), none);
  ops->gather_rows(untouched, no_indices, none);
  ops->sample(no_logits, no_logits, nullptr, nullptr);
  EXPECT_EQ(read(untouched), ones);
}

OCTAVO_TEST_ON(Rows, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
