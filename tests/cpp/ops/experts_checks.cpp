#include "ops/experts_checks.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace octavo::ops::testing {

ExpertsTest::Expected ExpertsTest::mix(const Layer& layer, const Choices& choices,
                                       std::vector<Decoded> gated) const {
  const int top_k = layer.rule.top_k;
  const std::int64_t tokens = std::ssize(choices.experts) / top_k;
  const std::int64_t hidden = layer.shape.hidden;
  const std::int64_t channels = layer.shape.channels;
  // A sum errs in proportion to its input, which here may be well above 1.
  std::vector<double> sum_errors(choices.owners.size());
  for (Decoded& x : gated) {
    if (ops->name() == "cpu avx512_bf16" && weight_dtype() == DType::bf16 &&
        layer.down.encoding.scales == Scales::none) {
      x.values = rounded_to(DType::bf16, x.values);  // as its dot products do
    }
#pragma omp parallel for if (x.rows * channels > parallel_elements)
    for (std::int64_t row = 0; row < x.rows; ++row) {
      const double squares = x.dot(row, {x.row(row), x.row(row) + channels});
      sum_errors[x.first_row + row] = sum_error(layer.down.encoding, x.rounding, true) *
                                      std::max(1.0, std::sqrt(squares / layer.shape.channels));
    }
  }

  Expected expected = {
      .spots = choose_spots(tokens, hidden, top_k * channels, std::ssize(gated) * channels),
      .values = std::vector<float>(tokens * hidden),
      .errors = std::vector<float>(tokens * hidden)};
  const double relative = 2 * rounding_error(activation_dtype());
#pragma omp parallel for schedule(dynamic, 16) if (tokens * hidden * channels > parallel_elements)
  for (std::int64_t column = 0; column < hidden; ++column) {
    if (!expected.spots.has_column(column)) continue;
    for (std::size_t group = 0; group < gated.size(); ++group) {
      const Decoded& x = gated[group];
      const auto weights = layer.down.real_row(choices.groups[group].expert, column);
      for (std::int64_t row = 0; row < x.rows; ++row) {
        const std::int64_t choice = choices.owners[x.first_row + row];
        if (!expected.spots.has(choice / top_k, column)) continue;
        const double sum = x.dot(row, weights);
        const double weight = choices.weights[choice];
        const double error = relative * std::abs(sum) + sum_errors[x.first_row + row];
        expected.values[choice / top_k * hidden + column] += static_cast<float>(weight * sum);
        expected.errors[choice / top_k * hidden + column] += static_cast<float>(weight * error);
      }
    }
  }
  return expected;
}

void ExpertsTest::check_result(const Batch& batch, const Result& result, const Expected& expected,
                               const std::vector<float>& shared, bool through_norm) {
  const std::int64_t tokens = batch.tokens;
  const std::int64_t hidden = expected.spots.columns;
  const double rounding = rounding_error(activation_dtype());
  const float factor = through_norm ? 0.75F : 1;
  ASSERT_TRUE(result.is_settled() || !on_cpu());
  std::vector<float> before;
  std::vector<float> found;
  Mismatches wrong(through_norm ? "the residual" : "the settled mixture");
  if (through_norm) {
    before = random_values(tokens * hidden, activation_dtype(), 12);
    const auto gains = random_values(hidden, DType::f32, 13);
    const TensorView residual = activations(before, tokens, hidden);
    const Operand out = blank_operand({}, tokens, hidden);
    ops->norm({.residual = residual, .update = result, .factor = factor, .gains = floats(gains)},
              out);
    found = read(residual);
    if (batch.nan_token < 0) {
      EXPECT_TRUE(
          all_close(read(out.elements), rms_norm(found, gains, 0), 3 * rounding + 1e-5, 1e-6));
    }
  } else {
    found = read(ops->settle(result));
  }
  ASSERT_EQ(std::ssize(found), tokens * hidden);

#pragma omp parallel for if (tokens * hidden > parallel_elements)
  for (std::int64_t token = 0; token < tokens; ++token) {
    if (token == batch.nan_token) continue;
    wrong.check_finite(token, &found[token * hidden], hidden);
    if (batch.is_padding(token)) continue;
    for (std::int64_t column = 0, i = token * hidden; column < hidden; ++column, ++i) {
      if (!expected.spots.has_column(column) || !expected.spots.has(token, column)) continue;
      const double extra = shared.empty() ? 0 : shared[i];
      const double update = extra + expected.values[i];
      const double value = (through_norm ? before[i] : 0) + factor * update;
      wrong.check(token, column, found[i], value,
                  expected.errors[i] +
                      rounding * (2 * std::abs(extra) + std::abs(update) + std::abs(value)));
    }
  }
  EXPECT_TRUE(wrong.are_none());
  if (batch.nan_token >= 0) {
    const auto row = found.begin() + batch.nan_token * hidden;
    EXPECT_TRUE(std::all_of(row, row + hidden, [](float x) { return std::isnan(x); }));
  }
}

void ExpertsTest::check_mixture(const Layer& layer, const Batch& batch) {
  const Case scope(*this, describe(layer, batch));
  const int hidden = layer.shape.hidden;
  const int channels = layer.shape.channels;
  const Experts experts = experts_of(layer);
  const ScratchNeed need =
      ops->experts_need(experts, std::max(batch.tokens, batch.declared_tokens));
  Scratch& scratch = scratch_for(need);
  Routing routing;
  Choices choices;
  ASSERT_NO_FATAL_FAILURE(route(layer, batch, scratch, routing, choices));

  const Operand x = ops->grouped_gated_linear(experts, routing, batch.activation, scratch);
  ASSERT_EQ(x.width(), channels);
  ASSERT_TRUE(x.format.rounding == experts.down.input().rounding);
  const Spots spots = choose_spots(std::int64_t{batch.tokens} * routing.top_k, channels, 2 * hidden,
                                   2 * std::ssize(choices.groups) * hidden);
  std::vector<Decoded> gated;
  Mismatches wrong("the gated rows");
  for (const RowGroup& group : choices.groups) {
    const Decoded sorted = decode(routing.sorted, group.first_row, group.rows);
    check_gating({.weights = layer.gate_up,
                  .expert = group.expert,
                  .bias = {},
                  .activation = batch.activation,
                  .x = sorted,
                  .out = gated.emplace_back(decode(x, group.first_row, group.rows)),
                  .sum_error = sum_error(layer.gate_up.encoding, sorted.rounding, true)},
                 spots, wrong);
  }
  ASSERT_TRUE(wrong.are_none());

  const Expected expected = mix(layer, choices, std::move(gated));
  check_result(batch, ops->grouped_linear(x, experts, routing, {}, scratch), expected, {}, false);
  {
    const Case inner(*this, "through norm");
    check_result(batch, ops->grouped_linear(x, experts, routing, {}, scratch_for(need)), expected,
                 {}, true);
  }

  // A shared expert's last GEMM leaves whatever such a GEMM does: scales, partial sums or nothing.
  const Weights shared = {{hidden, channels}, layer.down.encoding, weight_dtype(), 14};
  const auto weights = shared.make(*maker);
  const TensorView input =
      activations(random_values(std::int64_t{batch.tokens} * channels, weight_dtype(), 15),
                  batch.tokens, channels);
  auto shared_values = multiply(input, *weights);
  for (std::int64_t token = 0; !layer.shared_gate.empty() && token < batch.tokens; ++token) {
    const double logit = std::inner_product(layer.shared_gate.begin(), layer.shared_gate.end(),
                                            &batch.x[token * hidden], 0.0);
    for (int i = 0; i < hidden; ++i) shared_values[token * hidden + i] /= 1 + std::exp(-logit);
  }
  for (const bool through_norm : {false, true}) {
    const Case inner(*this, concat("with a shared expert", through_norm ? ", through norm" : ""));
    Scratch& both = scratch_for(ops->linear_need(*weights, batch.tokens) + need);
    const Result first = ops->linear(ops->round(input, weights->input(), both), *weights, {}, both);
    check_result(batch, ops->Ops::run_experts(experts, routing, batch.activation, first, both),
                 expected, shared_values, through_norm);
  }
}

}  // namespace octavo::ops::testing
