#include "engine/request.h"

#include <algorithm>
#include <utility>

#include "core/integer.h"

namespace octavo::engine {
namespace {

RequestId checked_id(const Submission& submission, const RequestLimits& limits) {
  validate(submission, limits);
  return submission.id;
}

int longest(int prompt_length, const SamplingParams& params, const RequestLimits& limits) {
  const std::int64_t max_tokens = params.max_tokens.value_or(limits.max_model_len);
  // The last token is never run, so it needs no slot.
  return static_cast<int>(std::min<std::int64_t>(
      {prompt_length + max_tokens, limits.max_model_len, limits.token_capacity + 1}));
}

Mask make_mask(const SamplingParams& params, int vocab_size) {
  if (!params.allowed_token_ids) return {};
  Mask mask(ceil_div(vocab_size, 32));
  for (const std::int32_t token : *params.allowed_token_ids) mask[token / 32] |= 1U << (token % 32);
  return mask;
}

std::shared_ptr<Constraint> make_constraint(const Submission& submission, int vocab_size) {
  if (!submission.grammar) return nullptr;
  return std::make_shared<Constraint>(submission.grammar, vocab_size);
}

Logprobs to_logprobs(const ops::Sample& sample, int alternatives) {
  Logprobs result{.token = sample.token, .logprob = sample.logprob, .rank = sample.rank};
  result.top.reserve(alternatives);
  for (int i = 0; i < alternatives; ++i) {
    result.top.emplace_back(sample.top_tokens[i], sample.top_logprobs[i]);
  }
  return result;
}

}  // namespace

Request::Request(Submission submission, const RequestLimits& limits)
    : id(checked_id(submission, limits)),
      params(std::move(submission.params)),
      cache_salt(std::move(submission.cache_salt)),
      priority(submission.priority),
      prompt_length(static_cast<int>(submission.prompt.size())),
      max_length(longest(prompt_length, params, limits)),
      edits(params, submission.prompt),
      allowed(make_mask(params, limits.vocab_size)),
      constraint(make_constraint(submission, limits.vocab_size)),
      tokens(std::move(submission.prompt)),
      to_score(params.prompt_logprobs ? prompt_length - 1 : 0) {}

bool Request::expects_mask() const {
  if (!constraint) return true;
  return pending > 0 ? !constraint->is_slow() : constraint->is_ready();
}

void Request::score_prompt(std::span<const ops::Sample> samples) {
  for (const ops::Sample& sample : samples) {
    prompt_logprobs.push_back(to_logprobs(sample, params.prompt_logprobs.value_or(0)));
  }
}

void Request::add_placeholders(int count) {
  tokens.resize(length() + count, placeholder);
  pending += count;
}

Event Request::accept(const ops::Sample& sample) {
  const int position = known();
  --pending;
  tokens[position] = sample.token;
  edits.count_output(sample.token);
  Event event{.id = id,
              .token = sample.token,
              .prompt_logprobs = std::exchange(prompt_logprobs, {}),
              .num_cached_tokens = num_cached_tokens.value_or(0),
              .queue_seconds = queued.count()};
  if (params.logprobs) event.logprobs = to_logprobs(sample, *params.logprobs);
  if (std::ranges::count(params.stop_token_ids, sample.token) > 0) {
    event.finish_reason = FinishReason::stop;
  } else if (position + 1 == max_length) {
    event.finish_reason = FinishReason::length;
  }
  return event;
}

Event Request::ending(FinishReason reason, std::string message) const {
  return {.id = id,
          .num_cached_tokens = num_cached_tokens.value_or(0),
          .finish_reason = reason,
          .message = std::move(message)};
}

}  // namespace octavo::engine
