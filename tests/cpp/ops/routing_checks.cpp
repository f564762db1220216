// The half of experts_checks.h that makes layers and follows a routing.

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "ops/experts_checks.h"

namespace octavo::ops::testing {

ExpertsTest::Layer ExpertsTest::describe_layer(MixtureShape shape, const RoutingRule& rule,
                                               Encoding encoding) {
  const auto [experts, hidden, channels] = shape;
  const float step = std::ldexp(1.0F, std::ilogb(2 / std::sqrt(hidden)));
  auto router = on_grid(step, random_values(experts * hidden, DType::f32, 9, step));
  for (int expert = 4; expert < experts; expert += 5) {
    std::copy_n(&router[expert / 3 * hidden], hidden, &router[expert * hidden]);
  }
  return {.shape = shape,
          .rule = rule,
          .router = router,
          .choice_bias = {},
          .gate_up = {{2 * channels, hidden, experts}, encoding, weight_dtype(), 10},
          .down = {{hidden, channels, experts}, encoding, weight_dtype(), 11},
          .router_matrix = matrix(router, experts, hidden)};
}

ExpertsTest::Layer ExpertsTest::make_layer(MixtureShape shape, const RoutingRule& rule,
                                           Encoding encoding) {
  Layer layer = describe_layer(shape, rule, encoding);
  layer.gate_up_matrix = layer.gate_up.make(*maker);
  layer.down_matrix = layer.down.make(*maker);
  return layer;
}

std::unique_ptr<Matrix> ExpertsTest::random_blocks(const MatrixShape& shape) {
  const std::int64_t blocks =
      shape.stacked_rows() / group_columns * (shape.columns / group_columns);
  const WeightFormat format = {.dtype = DType::e4m3,
                               .scales = std::vector(blocks, 2e-4F),
                               .block_rows = group_columns,
                               .input = {Rounding::per_group}};
  return maker->random(shape, format, 100, shape.rows);
}

Experts ExpertsTest::experts_of(const Layer& layer) {
  std::vector<float> router_gains = layer.router_factors;
  for (float& value : router_gains) value *= gain;
  return {.rule = layer.rule,
          .router = *layer.router_matrix,
          .choice_bias = floats(layer.choice_bias),
          .gate_up = *layer.gate_up_matrix,
          .down = *layer.down_matrix,
          .expert_factors = floats(layer.expert_factors),
          .shared_gate = floats(layer.shared_gate),
          .router_gains = floats(router_gains)};
}

Batch ExpertsTest::random_batch(const Layer& layer, int tokens) const {
  return {.tokens = tokens,
          .x = random_values(std::int64_t{tokens} * layer.shape.hidden, weight_dtype(), tokens)};
}

std::string ExpertsTest::describe(const Layer& layer, const Batch& batch) {
  const RoutingRule& rule = layer.rule;
  return concat(
      batch.tokens, batch.presence.empty() ? "" : " partly padded", " tokens to ", rule.top_k,
      " of ", layer.shape.experts, " experts, hidden ", layer.shape.hidden, ", channels ",
      layer.shape.channels, ", ", layer.gate_up.encoding, " (", layer.gate_up_matrix->kind(), "), ",
      name_of(batch.activation), rule.scoring == Scoring::softmax ? ", softmax" : ", sigmoid",
      layer.choice_bias.empty() ? "" : ", bias", rule.renormalizes ? ", renormalised" : "",
      batch.declared_tokens > 0 ? concat(", scratch for ", batch.declared_tokens) : "");
}

void ExpertsTest::read_choices(const Layer& layer, const Batch& batch, const Routing& routing,
                               Choices& choices) {
  const std::int32_t count = download(routing.group_count, 1)[0];
  ASSERT_TRUE(count >= 0 && count <= routing.max_groups)
      << count << " groups, of at most " << routing.max_groups;
  const std::int64_t sorted_rows = routing.sorted.rows();
  std::vector<std::int32_t> row_experts(sorted_rows, -1);
  std::int64_t end = 0;
  for (const RowGroup& group : download(routing.groups, count)) {
    ASSERT_TRUE(group.expert >= 0 && group.expert < layer.shape.experts && group.rows >= 0 &&
                group.rows <= routing.max_group_rows && group.first_row >= end &&
                group.first_row <= sorted_rows - group.rows)
        << concat("after row ", end, " of ", sorted_rows, ", expert ", group.expert, " has ",
                  group.rows, " rows from ", group.first_row, "; a group may have ",
                  routing.max_group_rows);
    end = group.first_row + group.rows;
    std::fill_n(row_experts.begin() + group.first_row, group.rows, group.expert);
    if (group.rows > 0) choices.groups.push_back(group);
  }

  const int top_k = layer.rule.top_k;
  const auto rows = download(routing.rows, batch.tokens * top_k);
  choices.weights = download(routing.weights, batch.tokens * top_k);
  choices.experts.assign(rows.size(), -1);
  choices.owners.assign(sorted_rows, -1);
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    const std::int32_t row = rows[i];
    const auto place = [&] { return concat("token ", i / top_k, ", choice ", i % top_k, ": "); };
    if (batch.is_padding(i / top_k)) {
      ASSERT_EQ(row, -1) << place() << "it is padding";
      continue;
    }
    ASSERT_TRUE(row >= 0 && row < sorted_rows && row_experts[row] >= 0)
        << place() << "row " << row << " is in no group";
    ASSERT_EQ(choices.owners[row], -1) << place() << "row " << row << " is taken";
    const auto here = choices.experts.begin() + i;
    ASSERT_EQ(std::count(here - i % top_k, here, row_experts[row]), 0)
        << place() << "it already has expert " << row_experts[row];
    choices.owners[row] = i;
    choices.experts[i] = row_experts[row];
  }
  for (std::int64_t row = 0; row < sorted_rows; ++row) {
    ASSERT_TRUE(row_experts[row] < 0 || choices.owners[row] >= 0)
        << "row " << row << " is in a group, but of no token";
  }
}

Norm ExpertsTest::norm_that_gives(const std::vector<float>& x, int tokens, int width,
                                  bool has_bias) {
  std::vector<float> residual = x;
  std::vector<float> update(x.size());
  std::vector<float> bias(width);
  for (int i = 1; has_bias && i < width; i += 2) bias[i] = static_cast<float>(i % 7 + 1);
  for (std::size_t i = 0; i < x.size(); ++i) {
    const float own = bias[i % width];
    update[i] = i % 3 == 0 && own == 0 ? 2 * std::exchange(residual[i], 0) : -own;
  }
  return {.residual = activations(residual, tokens, width),
          .update = {.elements = activations(update, tokens, width),
                     .bias = has_bias ? upload(bias) : nullptr},
          .factor = 0.5F,
          .gains = tensor(std::vector<float>(width, gain), DType::f32, {width}),
          .epsilon = gain * gain};
}

void ExpertsTest::route(const Layer& layer, const Batch& batch, Scratch& scratch, Routing& routing,
                        Choices& choices) {
  const int hidden = layer.shape.hidden;
  RoutedTokens tokens = {.x = activations(batch.x, batch.tokens, hidden)};
  if (!batch.presence.empty()) {
    tokens.presence =
        batch.presence_dtype == DType::i64
            ? indices(batch.presence)
            : indices(std::vector<std::int32_t>(batch.presence.begin(), batch.presence.end()));
  }
  if (batch.tokens % 4 != 3 || !layer.router_factors.empty()) {  // else the norm is optional
    tokens.norm = norm_that_gives(batch.x, batch.tokens, hidden, batch.has_bias);
    tokens.x = activations(std::vector<float>(batch.x.size(), NAN), batch.tokens, hidden);
  }
  // The counters are optional, so some batches go without.
  if (batch.tokens % 3 != 0) tokens.reached = indices(std::vector<std::int64_t>{1000, 7});
  routing = ops->route(experts_of(layer), tokens, scratch);
  ASSERT_EQ(routing.tokens, batch.tokens);
  ASSERT_EQ(routing.top_k, layer.rule.top_k);
  ASSERT_EQ(routing.sorted.width(), hidden);
  ASSERT_TRUE(routing.sorted.format.rounding == layer.gate_up_matrix->input().rounding);
  ASSERT_NO_FATAL_FAILURE(read_choices(layer, batch, routing, choices));

  if (batch.nan_token < 0) {
    EXPECT_TRUE(read(tokens.x) == batch.x) << "a shared expert reads the tokens as they are";
  }

  Mismatches wrong("the sorted rows");
  std::set<std::int32_t> reached;
  for (const RowGroup& group : choices.groups) {
    reached.insert(group.expert);
    const Decoded sorted = decode(routing.sorted, group.first_row, group.rows);
#pragma omp parallel for if (sorted.rows * hidden > parallel_elements)
    for (std::int64_t row = 0; row < sorted.rows; ++row) {
      const std::int64_t token = choices.owners[group.first_row + row] / routing.top_k;
      const float* exact = &batch.x[token * hidden];
      if (token == batch.nan_token) continue;
      if (sorted.rounding != Rounding::none) {
        sorted.check_rounding(row, exact, 1e-6, wrong);
        continue;
      }
      for (int i = 0; i < hidden; ++i) {
        wrong.check(group.first_row + row, i, sorted.row(row)[i], exact[i], 0);
      }
    }
  }
  EXPECT_TRUE(wrong.are_none());
  if (tokens.reached) {
    EXPECT_EQ(download(tokens.reached.as<std::int64_t>(), 2),
              (std::vector<std::int64_t>{1000 + std::ssize(reached), 8}));
  }
}

}  // namespace octavo::ops::testing
