#pragma once

// Sampling as ops/sampling.h words it: in double precision, and with a sort.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ops/sampling.h"

namespace octavo::ops::testing {

/// A row to sample, with what its rule points to still on the host.
struct Row {
  std::vector<float> logits;
  SampleRule rule = {};
  std::vector<TokenEdit> edits = {};
  std::vector<std::int32_t> uncounted = {};
  std::vector<std::uint32_t> allowed = {};
};

/// Likeliest first, and the lowest id first on a tie.
template <class T>
std::vector<int> ranking(const std::vector<T>& logits) {
  std::vector<int> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::stable_sort(tokens, [&](int a, int b) { return logits[a] > logits[b]; });
  return tokens;
}

template <class T>
double log_sum_exp(const std::vector<T>& logits) {
  const double peak = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - peak);
  return peak + std::log(total);
}

/// The logits over the temperature, with -inf for the tokens that a filter drops. For a row without
/// edits. `slack` moves top_p.
inline std::vector<double> filtered_logits(const Row& row, double slack = 0) {
  const SampleRule& rule = row.rule;
  std::vector<double> logits(row.logits.begin(), row.logits.end());
  for (double& logit : logits) logit /= rule.temperature;
  const std::vector<int> order = ranking(logits);
  const auto drop_below = [&](double floor) {
    for (double& logit : logits) logit = logit < floor ? -INFINITY : logit;
  };
  drop_below(logits[order[0]] + std::log(rule.min_p));
  if (rule.top_k > 0 && rule.top_k < std::ssize(order)) drop_below(logits[order[rule.top_k - 1]]);
  if (rule.top_p < 1) {
    const double log_total = log_sum_exp(logits);
    double mass = 0;
    for (const int token : order) {
      mass += std::exp(logits[token] - log_total);
      if (mass < rule.top_p + slack) continue;
      drop_below(logits[token]);
      break;
    }
  }
  return logits;
}

/// What step 4 maximises.
inline std::vector<double> noisy_logits(const Row& row, double slack) {
  std::vector<double> logits = filtered_logits(row, slack);
  for (int token = 0; token < std::ssize(logits); ++token) {
    logits[token] -= std::log(-std::log(double{token_draw(row.rule, token)}));
  }
  return logits;
}

}  // namespace octavo::ops::testing
