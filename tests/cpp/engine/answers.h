#pragma once

#include <gtest/gtest.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/random.h"
#include "engine/event.h"

namespace octavo::engine {

using Tokens = std::vector<std::int32_t>;

inline Tokens random_tokens(int count, std::uint64_t seed, int vocab_size = 50) {
  Tokens tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = static_cast<int>(random_bits(seed, i) % vocab_size);
  return tokens;
}

/// One request's events, joined.
struct Answer {
  Tokens tokens;
  std::vector<Logprobs> logprobs;
  std::vector<Logprobs> prompt_logprobs;
  int num_cached_tokens = 0;
  std::optional<FinishReason> finish_reason;
  std::string message;
};

using Answers = std::map<RequestId, Answer>;

inline void join(Answers& answers, const std::vector<Event>& events) {
  for (const Event& event : events) {
    Answer& answer = answers[event.id];
    EXPECT_FALSE(answer.finish_reason) << "request " << event.id << " went on after its end";
    if (answer.tokens.empty()) answer.prompt_logprobs = event.prompt_logprobs;
    if (event.token) answer.tokens.push_back(*event.token);
    if (event.logprobs) answer.logprobs.push_back(*event.logprobs);
    answer.num_cached_tokens = event.num_cached_tokens;
    answer.finish_reason = event.finish_reason;
    answer.message = event.message;
  }
}

/// To the bit.
inline void expect_identical(const Answer& actual, const Answer& expected) {
  EXPECT_EQ(actual.tokens, expected.tokens);
  EXPECT_TRUE(actual.logprobs == expected.logprobs);
  EXPECT_TRUE(actual.prompt_logprobs == expected.prompt_logprobs);
  EXPECT_TRUE(actual.finish_reason == expected.finish_reason);
}

}  // namespace octavo::engine
