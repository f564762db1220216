#include "engine/token_edits.h"

#include <algorithm>
#include <limits>

namespace octavo::engine {

TokenEdits::TokenEdits(const SamplingParams& params, std::span<const std::int32_t> prompt)
    : counts_outputs_(params.has_penalties()),
      min_tokens_(params.min_tokens),
      biases_(params.logit_bias) {
  if (min_tokens_ > 0) {
    for (const std::int32_t token : params.stop_token_ids) stops_.push_back(place_of(token));
  }
  if (params.repetition_penalty != 1) {
    for (const std::int32_t token : prompt) edit_of(token).in_prompt = true;
  }
}

void TokenEdits::count_output(std::int32_t token) {
  if (counts_outputs_) ++edit_of(token).output_count;
}

void TokenEdits::write(int outputs, ops::TokenEdit* target) const {
  std::ranges::copy(own_, std::ranges::copy(biases_.edits(), target).out);
  for (const auto& [place, edit] : changed_biases_) target[place] = edit;
  if (outputs >= min_tokens_) return;
  for (const std::size_t place : stops_)
    target[place].bias = -std::numeric_limits<float>::infinity();
}

std::size_t TokenEdits::place_of(std::int32_t token) {
  if (const auto place = biases_.find(token)) return *place;
  const auto [index, is_new] = index_in_own_.try_emplace(token, own_.size());
  if (is_new) own_.push_back({.token = token});
  return biases_.edits().size() + index->second;
}

ops::TokenEdit& TokenEdits::edit_of(std::int32_t token) {
  const auto shared = biases_.edits();
  const std::size_t place = place_of(token);
  if (place >= shared.size()) return own_[place - shared.size()];
  return changed_biases_.try_emplace(place, shared[place]).first->second;
}

}  // namespace octavo::engine
