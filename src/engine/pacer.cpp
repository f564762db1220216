#include "engine/pacer.h"

#include <algorithm>

namespace octavo::engine {

Work Work::of(const Step& step) {
  Work work{.passes = 1.0 * step.passes};
  for (const Chunk& chunk : step.chunks) work.add(chunk.begin, chunk.end);
  return work;
}

void Work::add(int begin, int end) {
  if (begin == end) return;
  tokens += end - begin;
  keys += end;
  pairs += (end - begin) * (begin + end + 1.0) / 2;
}

double StepModel::seconds(const Work& work) const {
  const Vector terms = terms_of(work);
  double sum = 0;
  for (int i = 0; i < size; ++i) sum += prices_[i] * terms[i];
  return sum;
}

void StepModel::learn(const Work& work, double seconds) {
  constexpr double memory = 0.99;  // the weight that earlier steps keep
  constexpr int sweeps = 50;
  Vector terms = terms_of(work);
  for (double& term : terms) term /= std::max(seconds, 1e-6);
  for (int i = 0; i < size; ++i) {
    sums_[i] = memory * sums_[i] + terms[i];
    for (int j = 0; j < size; ++j) products_[i][j] = memory * products_[i][j] + terms[i] * terms[j];
  }
  // One price at a time, from where they stand: what recent steps leave open then stays as it was.
  for (int turn = 0; turn < sweeps * size; ++turn) {
    const int i = turn % size;
    if (products_[i][i] == 0) continue;  // no step has had any of this part
    double missing = sums_[i];
    for (int j = 0; j < size; ++j) missing -= products_[i][j] * prices_[j];
    prices_[i] = std::max(prices_[i] + missing / products_[i][i], 0.0);
  }
}

bool Pacer::affords(const Work& work) const {
  return work.tokens <= 1.25 * largest_.tokens + 32 && work.pairs <= 4 * largest_.pairs &&
         model_.seconds(work) <= fill_ * target_;
}

void Pacer::learn(const Step& step, double seconds) {
  // Decodes alone are bound by memory, and say little of what a prompt's token costs.
  if (step.prompt_tokens() == 0) return;
  if (step.decodes > 0 && step.prompt_tokens() > least_prompt_tokens) {
    // This comes to rest where one such step in 150 is late.
    fill_ = std::clamp(fill_ * (seconds > target_ ? 0.97 : 1.0002), 0.5, 1.0);
  }
  const Work work = Work::of(step);
  model_.learn(work, seconds);
  largest_.tokens = std::max(largest_.tokens, work.tokens);
  largest_.pairs = std::max(largest_.pairs, work.pairs);
}

bool Pacer::is_beyond_help(const Step& step, double seconds) const {
  return seconds > target_ && step.decodes > 0 && step.prompt_tokens() <= least_prompt_tokens;
}

}  // namespace octavo::engine
