// Comparing two rows of logits.

#include <algorithm>
#include <cmath>
#include <span>

#include "ops/comparison.h"
#include "ops/fixture.h"

namespace octavo::ops::testing {
namespace {

using Compare = OpsTest;

std::vector<double> log_softmax(std::span<const float> logits) {
  double mass = 0;
  for (const double logit : logits) mass += std::exp(logit);
  std::vector<double> logprobs;
  for (const double logit : logits) logprobs.push_back(logit - std::log(mass));
  return logprobs;
}

TEST_P(Compare, FollowsTheDefinitions) {
  constexpr int rows = 4;
  for (const int size : {3, 1003, 50000}) {
    auto reference = random_values(rows * size, DType::f32, 1, 3);
    auto logits = random_values(rows * size, DType::f32, 2, 0.2F);
    std::fill_n(logits.begin(), size, -40);  // row 0 only moves
    for (int i = 0; i < rows * size; ++i) logits[i] += reference[i];
    reference[2 * size + 2] = logits[2 * size + 1] = logits[3 * size + 1] = 20;
    const std::vector<std::int32_t> targets = {0, size - 1, 1, 2};

    Comparison* out = upload(std::vector<Comparison>(rows));
    compare(tensor(reference, DType::f32, {rows, size}), tensor(logits, DType::f32, {rows, size}),
            indices(targets), out, stream());
    const std::vector<Comparison> found = download(out, rows);
    for (int row = 0; row < rows; ++row) {
      const auto p = log_softmax(std::span(reference).subspan(row * size, size));
      const auto q = log_softmax(std::span(logits).subspan(row * size, size));
      double divergence = 0;
      for (int i = 0; i < size; ++i) divergence += std::exp(p[i]) * (p[i] - q[i]);
      const auto top = std::ranges::max_element(q) - q.begin();
      EXPECT_NEAR(found[row].divergence, divergence, 1e-5 + 1e-4 * divergence);
      EXPECT_NEAR(found[row].logprob, q[targets[row]], 1e-4);
      EXPECT_EQ(found[row].agrees, std::ranges::max_element(p) - p.begin() == top);
      EXPECT_EQ(found[row].predicts, top == targets[row]);
    }
  }
}

OCTAVO_TEST_ON(Compare, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
