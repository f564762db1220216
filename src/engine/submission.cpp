#include "engine/submission.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "core/check.h"
#include "ops/sampling.h"

namespace octavo::engine {
namespace {

void check_tokens(const char* name, std::span<const std::int32_t> tokens, int vocab_size) {
  for (const std::int32_t token : tokens) {
    require(token >= 0 && token < vocab_size, "engine.add: ", name, " holds token ", token,
            ", but the vocabulary has ids 0 to ", vocab_size - 1);
  }
}

/// NaN is in no range.
template <class T>
void check_range(const char* name, T value, T lowest, T highest) {
  require(value >= lowest && value <= highest, "engine.add: ", name, " is ", value, ", outside [",
          lowest, ", ", highest, "]");
}

void check_prompt(const std::vector<std::int32_t>& prompt, const RequestLimits& limits) {
  require(!prompt.empty(), "engine.add: the prompt is empty; give at least one token");
  require(std::ssize(prompt) < limits.max_model_len, "engine.add: the prompt has ", prompt.size(),
          " tokens, but max_model_len is ", limits.max_model_len,
          " and the answer needs at least one; shorten the prompt or raise max_model_len");
  require(std::ssize(prompt) <= limits.token_capacity, "engine.add: the prompt has ", prompt.size(),
          " tokens, but the whole cache holds ", limits.token_capacity,
          "; shorten the prompt or raise num_gpu_blocks_override");
  check_tokens("the prompt", prompt, limits.vocab_size);
}

void check_numbers(const SamplingParams& params, int vocab_size) {
  const int max_tokens = params.max_tokens.value_or(std::numeric_limits<int>::max());
  require(max_tokens > 0, "engine.add: max_tokens is ", max_tokens, ", but it must be at least 1");
  check_range("min_tokens", params.min_tokens, 0, max_tokens);
  require(std::isfinite(params.temperature) && params.temperature >= 0,
          "engine.add: temperature is ", params.temperature,
          ", but it must be finite and not negative");
  require(params.top_p > 0 && params.top_p <= 1, "engine.add: top_p is ", params.top_p,
          ", outside (0, 1]");
  require(params.top_k >= -1, "engine.add: top_k is ", params.top_k,
          "; give a positive count, or 0 or -1 for all tokens");
  check_range("min_p", params.min_p, 0.0F, 1.0F);
  check_range("presence_penalty", params.presence_penalty, -2.0F, 2.0F);
  check_range("frequency_penalty", params.frequency_penalty, -2.0F, 2.0F);
  require(std::isfinite(params.repetition_penalty) && params.repetition_penalty > 0,
          "engine.add: repetition_penalty is ", params.repetition_penalty,
          ", but it must be positive and finite");
  const int max_logprobs = std::min(ops::max_top_logprobs, vocab_size);
  check_range("logprobs", params.logprobs.value_or(0), 0, max_logprobs);
  check_range("prompt_logprobs", params.prompt_logprobs.value_or(0), 0, max_logprobs);
}

}  // namespace

void validate(const Submission& submission, const RequestLimits& limits) {
  const SamplingParams& params = submission.params;
  check_prompt(submission.prompt, limits);
  check_numbers(params, limits.vocab_size);
  check_tokens("stop_token_ids", params.stop_token_ids, limits.vocab_size);
  for (const ops::TokenEdit& edit : params.logit_bias.edits()) {
    check_tokens("logit_bias", {&edit.token, 1}, limits.vocab_size);
    require(edit.bias < std::numeric_limits<float>::infinity(),
            "engine.add: the logit_bias of token ", edit.token, " is ", edit.bias,
            ", but it must be finite or -inf");
  }
  if (params.allowed_token_ids) {
    require(!params.allowed_token_ids->empty(),
            "engine.add: allowed_token_ids is empty; leave it unset to allow every token");
    check_tokens("allowed_token_ids", *params.allowed_token_ids, limits.vocab_size);
  }
}

}  // namespace octavo::engine
