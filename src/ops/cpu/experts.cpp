#include "ops/cpu/experts.h"

#include <algorithm>
#include <cmath>

#include "device/cpu/threads.h"
#include "ops/cpu/router.h"

namespace octavo::ops::cpu {
namespace {

constexpr int group_words = sizeof(RowGroup) / sizeof(std::int32_t);

bool is_padding(const TensorView& presence, std::int64_t token) {
  if (!presence) return false;
  return presence.dtype == DType::i32 ? presence.as<std::int32_t>()[token] < 0
                                      : presence.as<std::int64_t>()[token] < 0;
}

std::span<const RowGroup> groups_of(const Routing& routing) {
  return {routing.groups, routing.groups + *routing.group_count};
}

/// The groups lie side by side from row 0 on, and end here.
std::int64_t rows_in(std::span<const RowGroup> groups) {
  return groups.empty() ? 0 : groups.back().first_row + groups.back().rows;
}

}  // namespace

ScratchNeed ExpertOps::need(const Experts& experts, std::int64_t tokens) {
  const auto words = [](std::int64_t rows, std::int64_t width) {
    return ScratchNeed::of_tensor(DType::f32, rows, width);
  };
  const std::int64_t count = experts.router.shape().rows;
  const std::int64_t hidden = experts.down.shape().rows;
  const std::int64_t channels = experts.down.shape().columns;
  const std::int64_t rows = tokens * experts.rule.top_k;
  const ScratchNeed choices = words(tokens, experts.rule.top_k);
  const ScratchNeed routing = choices + choices + words(count, group_words) + words(1, 1) +
                              words(rows, hidden) +
                              words(tokens, experts.router_gains ? hidden : 0);
  // Each GEMM's sums are used up by the op that makes them.
  const ScratchNeed sums = words(tokens, count) | words(rows, 2 * channels) | words(rows, hidden);
  return routing + words(rows, channels) + words(tokens, hidden) +
         ScratchNeed{.temporary = sums.kept};
}

Routing ExpertOps::route(const Experts& experts, const RoutedTokens& tokens,
                         const TensorView& router_input, Scratch& scratch) {
  const std::int64_t count = tokens.x.shape[0];
  const std::int64_t hidden = tokens.x.shape[1];
  const std::int64_t expert_count = experts.router.shape().rows;
  const int top_k = experts.rule.top_k;
  auto* rows = scratch.tensor(DType::i32, count, top_k).as<std::int32_t>();
  auto* weights = scratch.tensor(DType::f32, count, top_k).as<float>();
  auto* groups = scratch.tensor(DType::i32, expert_count, group_words).as<RowGroup>();
  auto* group_count = scratch.tensor(DType::i32, 1, 1).as<std::int32_t>();
  const TensorView sorted = scratch.plain(count * top_k, hidden);

  const TensorView logits = scratch.temporary(DType::f32, count, expert_count);
  gemms_.run(router_input, experts.router, logits);
  constexpr int logit_cost = 32;  // in elements of a vectorised pass
  device::for_each_row(threads_, count, logit_cost * expert_count, [&](std::int64_t token) {
    if (is_padding(tokens.presence, token)) {
      std::fill_n(rows + token * top_k, top_k, -1);
      std::fill_n(weights + token * top_k, top_k, 0);
      return;
    }
    if (experts.router_bias) {
      rows_.add(row_of(logits, token), experts.router_bias.as<float>(), 1, expert_count);
    }
    choose_experts(experts.rule, {row_of(logits, token), row_of(logits, token + 1)},
                   experts.choice_bias.as<float>(), rows + token * top_k, weights + token * top_k);
    if (!experts.expert_factors) return;
    for (std::int64_t choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
      weights[choice] *= experts.expert_factors.as<float>()[rows[choice]];
    }
  });
  *group_count = sort_choices({rows, rows + count * top_k}, groups);
  device::for_each_row(threads_, count * top_k, hidden, [&](std::int64_t choice) {
    if (rows[choice] < 0) return;
    std::copy_n(row_of(tokens.x, choice / top_k), hidden, row_of(sorted, rows[choice]));
  });
  if (tokens.reached) {
    tokens.reached.as<std::int64_t>()[0] += *group_count;
    tokens.reached.as<std::int64_t>()[1] += 1;
  }
  return {.sorted = {sorted},
          .tokens = count,
          .top_k = top_k,
          .rows = rows,
          .weights = weights,
          .groups = groups,
          .group_count = group_count,
          .max_groups = static_cast<int>(expert_count),
          .max_group_rows = static_cast<int>(count),
          .unsorted = tokens.x.data};
}

float ExpertOps::shared_weight(const Experts& experts, const Routing& routing,
                               std::int64_t token) const {
  if (!experts.shared_gate) return 1;
  const std::int64_t hidden = routing.sorted.width();
  const float* x = static_cast<const float*>(routing.unsorted) + token * hidden;
  return 1 / (1 + std::exp(-rows_.dot(x, experts.shared_gate.as<float>(), hidden)));
}

Operand ExpertOps::gated_linear(const Experts& experts, const Routing& routing,
                                Activation activation, Scratch& scratch) {
  const std::int64_t channels = experts.down.shape().columns;
  const TensorView out = scratch.plain(routing.sorted.rows(), channels);
  const TensorView sums = scratch.temporary(DType::f32, routing.sorted.rows(), 2 * channels);
  gemms_.run(routing.sorted.elements, experts.gate_up, groups_of(routing), sums);
  add_bias(sums, experts.gate_up_bias, routing);
  device::for_each_row(threads_, rows_in(groups_of(routing)), 2 * channels, [&](std::int64_t row) {
    if (experts.clamp) {
      rows_.clamped_gate(*experts.clamp, row_of(sums, row), row_of(out, row), channels);
    } else {
      rows_.gate(activation, row_of(sums, row), row_of(sums, row) + channels, row_of(out, row),
                 channels);
    }
  });
  return {out};
}

Result ExpertOps::linear(const Operand& x, const Experts& experts, const Routing& routing,
                         const Result& shared, Scratch& scratch) {
  const std::int64_t hidden = experts.down.shape().rows;
  const TensorView out = scratch.plain(routing.tokens, hidden);
  const TensorView sums = scratch.temporary(DType::f32, x.rows(), hidden);
  gemms_.run(x.elements, experts.down, groups_of(routing), sums);
  add_bias(sums, experts.down_bias, routing);
  const int top_k = routing.top_k;
  device::for_each_row(threads_, routing.tokens, top_k * hidden, [&](std::int64_t token) {
    float* total = row_of(out, token);
    if (shared) {
      const float weight = shared_weight(experts, routing, token);
      rows_.scale(row_of(shared.elements, token), weight, total, hidden);
    } else {
      std::fill_n(total, hidden, 0);
    }
    for (std::int64_t choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
      if (routing.rows[choice] < 0) continue;
      rows_.add(total, row_of(sums, routing.rows[choice]), routing.weights[choice], hidden);
    }
  });
  return {out};
}

void ExpertOps::add_bias(const TensorView& sums, const TensorView& bias,
                         const Routing& routing) const {
  if (!bias) return;
  const std::span groups = groups_of(routing);
  device::for_each_row(threads_, rows_in(groups), sums.shape[1], [&](std::int64_t row) {
    const auto after = std::ranges::upper_bound(groups, row, {}, &RowGroup::first_row);
    rows_.add(row_of(sums, row), row_of(bias, std::prev(after)->expert), 1, sums.shape[1]);
  });
}

}  // namespace octavo::ops::cpu
