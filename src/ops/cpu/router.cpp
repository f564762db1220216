#include "ops/cpu/router.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

namespace octavo::ops::cpu {
namespace {

template <class T>
using ForEachExpert = std::array<T, max_experts>;

void score(Scoring scoring, std::span<const float> logits, float* scores) {
  const std::size_t count = logits.size();
  if (scoring == Scoring::sigmoid) {
    for (std::size_t i = 0; i < count; ++i) scores[i] = 1 / (1 + std::exp(-logits[i]));
    return;
  }
  const float peak = *std::max_element(logits.begin(), logits.end());
  for (std::size_t i = 0; i < count; ++i) scores[i] = std::exp(logits[i] - peak);
  const float total = std::accumulate(scores, scores + count, 0.0F);
  for (std::size_t i = 0; i < count; ++i) scores[i] /= total;
}

}  // namespace

void choose_experts(const RoutingRule& rule, std::span<const float> logits, const float* bias,
                    std::int32_t* experts, float* weights) {
  const std::int64_t count = std::ssize(logits);
  ForEachExpert<float> scores;
  score(rule.scoring, logits, scores.data());

  ForEachExpert<float> merits;
  ForEachExpert<std::int32_t> order;
  for (std::int32_t i = 0; i < count; ++i) {
    const float merit = bias ? scores[i] + bias[i] : logits[i];
    merits[i] = std::isnan(merit) ? -std::numeric_limits<float>::infinity() : merit;
    order[i] = i;
  }
  std::partial_sort_copy(order.begin(), order.begin() + count, experts, experts + rule.top_k,
                         [&](std::int32_t a, std::int32_t b) {
                           return merits[a] != merits[b] ? merits[a] > merits[b] : a < b;
                         });

  float chosen = 0;
  for (int k = 0; k < rule.top_k; ++k) chosen += scores[experts[k]];
  const float divisor = rule.renormalizes && chosen != 0 ? chosen : 1;
  for (int k = 0; k < rule.top_k; ++k) weights[k] = scores[experts[k]] / divisor * rule.factor;
}

std::int32_t sort_choices(std::span<std::int32_t> choices, RowGroup* groups) {
  ForEachExpert<std::int32_t> rows = {};
  for (const std::int32_t expert : choices) {
    if (expert >= 0) ++rows[expert];
  }
  ForEachExpert<std::int32_t> next_row;
  std::exclusive_scan(rows.begin(), rows.end(), next_row.begin(), 0);
  std::int32_t count = 0;
  for (std::int32_t expert = 0; expert < max_experts; ++expert) {
    if (rows[expert] == 0) continue;
    groups[count++] = {.expert = expert, .first_row = next_row[expert], .rows = rows[expert]};
  }
  for (std::int32_t& choice : choices) {
    if (choice >= 0) choice = next_row[choice]++;
  }
  return count;
}

}  // namespace octavo::ops::cpu
