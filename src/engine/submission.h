#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/biases.h"
#include "engine/grammar.h"

namespace octavo::engine {

using RequestId = std::uint64_t;

/// The options have vLLM's meanings.
struct SamplingParams {
  std::uint64_t seed = 0;
  std::optional<int> max_tokens = {};  ///< if unset, as many as the model and the cache allow
  int min_tokens = 0;                  ///< until then, no stop token can be drawn
  std::vector<std::int32_t> stop_token_ids = {};
  float temperature = 1;
  float top_p = 1;
  int top_k = 0;  ///< 0 or -1 is off
  float min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  Biases logit_bias = {};
  std::optional<std::vector<std::int32_t>> allowed_token_ids = {};
  std::optional<int> logprobs = {};  ///< alternatives to report with each token
  std::optional<int> prompt_logprobs = {};

  bool has_penalties() const {
    return presence_penalty != 0 || frequency_penalty != 0 || repetition_penalty != 1;
  }
};

/// What a caller asks for: one completion of one prompt.
struct Submission {
  RequestId id = 0;
  std::vector<std::int32_t> prompt = {};
  SamplingParams params = {};
  std::string cache_salt = {};  ///< only requests with equal salts share cached prefixes
  std::shared_ptr<const Grammar> grammar = {};  ///< optional; its end tokens must be stop tokens
  std::int64_t priority = 0;                    ///< lower goes first, and preempts higher
};

/// What an engine can take.
struct RequestLimits {
  int vocab_size = 0;
  int max_model_len = 0;
  std::int64_t token_capacity = 0;  ///< the longest request that the cache holds
};

/// Throws `InvalidArgument`, naming the cause, if `submission` is malformed or can never run.
void validate(const Submission& submission, const RequestLimits& limits);

}  // namespace octavo::engine
