#include "engine/token_edits.h"

#include <algorithm>
#include <limits>

namespace octavo::engine {

TokenEdits::TokenEdits(const SamplingParams& params, std::span<const std::int32_t> prompt)
    : counts_outputs_(params.has_penalties()), min_tokens_(params.min_tokens) {
  if (min_tokens_ > 0) {
    for (const std::int32_t token : params.stop_token_ids) edit_of(token);
    num_stops_ = edits_.size();
  }
  for (const auto& [token, bias] : params.logit_bias) edit_of(token).bias = bias;
  if (params.repetition_penalty != 1) {
    for (const std::int32_t token : prompt) edit_of(token).in_prompt = true;
  }
}

void TokenEdits::count_output(std::int32_t token) {
  if (counts_outputs_) ++edit_of(token).output_count;
}

void TokenEdits::write(int outputs, ops::TokenEdit* target) const {
  std::ranges::copy(edits_, target);
  if (outputs >= min_tokens_) return;
  for (ops::TokenEdit& stop : std::span(target, num_stops_)) {
    stop.bias = -std::numeric_limits<float>::infinity();
  }
}

ops::TokenEdit& TokenEdits::edit_of(std::int32_t token) {
  const auto [index, is_new] = index_of_.try_emplace(token, edits_.size());
  if (is_new) edits_.push_back({.token = token});
  return edits_[index->second];
}

}  // namespace octavo::engine
