// `Ops::gate`.

#include <cmath>
#include <numbers>

#include "ops/fixture.h"

namespace octavo::ops::testing {
namespace {

class Gates : public OpsTest {};

double activate(std::optional<Activation> activation, double x) {
  if (activation != Activation::gelu_tanh) return (activation ? x : 1) / (1 + std::exp(-x));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

TEST_P(Gates, MultiplyColumnsOfWiderRows) {
  constexpr int rows = 5;
  constexpr int stride = 512;
  const std::vector<float> all = random_values(rows * stride, activation_dtype(), 1, 4);
  const TensorView both = activations(all, rows, stride);
  for (const int width : cases<int>({8, 256}, {1, 75})) {
    for (const std::optional<Activation> activation :
         {std::optional<Activation>{}, {Activation::silu}, {Activation::gelu_tanh}}) {
      const TensorView out = blank(activation_dtype(), {rows, width});
      ops->gate({.activation = activation,
                 .gates = both.slice(1, 256, width),
                 .values = both.slice(1, 8, width),
                 .out = out});
      std::vector<double> expected(rows * width);
      for (int i = 0; i < rows * width; ++i) {
        const float* own = &all[i / width * stride + i % width];
        expected[i] = activate(activation, own[256]) * own[8];
      }
      EXPECT_TRUE(all_close(read(out), expected, rounding_error(activation_dtype()) + 1e-5, 1e-6));
    }
  }
}

TEST_P(Gates, MayOverwriteEitherInput) {
  constexpr int rows = 3;
  constexpr int width = 4104;  // a GPU gives each row three blocks
  const auto input = [&](int seed) {
    return activations(random_values(rows * width, activation_dtype(), seed, 4), rows, width);
  };
  const TensorView apart = blank(activation_dtype(), {rows, width});
  ops->gate({.gates = input(1), .values = input(2), .out = apart});
  const TensorView gates = input(1);
  const TensorView values = input(2);
  ops->gate({.gates = gates, .values = input(2), .out = gates});
  ops->gate({.gates = input(1), .values = values, .out = values});
  EXPECT_EQ(read(gates), read(apart));
  EXPECT_EQ(read(values), read(apart));
}

OCTAVO_TEST_ON(Gates, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
