#include "engine/token_edits.h"

#include <algorithm>

namespace octavo::engine {

TokenEdits::TokenEdits(const SamplingParams& params, std::span<const std::int32_t> prompt)
    : counts_outputs_(params.has_penalties()), biases_(params.logit_bias) {
  if (params.min_tokens > 0) {
    for (const std::int32_t token : params.stop_token_ids) edit_of(token).is_stop = true;
  }
  if (params.repetition_penalty != 1) {
    for (const std::int32_t token : prompt) edit_of(token).in_prompt = true;
  }
}

void TokenEdits::count_output(std::int32_t token) {
  if (counts_outputs_) ++edit_of(token).output_count;
}

void TokenEdits::write(ops::TokenEdit* target) const {
  std::ranges::copy(own_, std::ranges::copy(biases_.edits(), target).out);
  for (const auto& [place, edit] : changed_biases_) target[place] = edit;
}

ops::TokenEdit& TokenEdits::edit_of(std::int32_t token) {
  if (const auto place = biases_.find(token)) {
    return changed_biases_.try_emplace(*place, biases_.edits()[*place]).first->second;
  }
  const auto [index, is_new] = index_in_own_.try_emplace(token, own_.size());
  if (is_new) own_.push_back({.token = token});
  return own_[index->second];
}

}  // namespace octavo::engine
