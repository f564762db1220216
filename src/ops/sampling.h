#pragma once

// What sampling means, for every device. A row of logits becomes a token in four steps:
//  1. edit: penalties and biases (`edited_logit`), and -inf for tokens outside the allowed mask;
//  2. divide by the temperature; at 0, the largest edited logit wins, and the lowest id on a tie;
//  3. filter by min_p, then top_k, then top_p, each among what the one before kept. Tokens that
//     tie with the last one kept are kept too;
//  4. take the kept token with the largest logit + `gumbel_noise`.
// Log-probabilities and ranks describe the logits before step 1.

#include <cmath>
#include <cstdint>

#include "core/host_device.h"
#include "core/random.h"

namespace octavo::ops {

/// The most alternatives that one position can report.
constexpr int max_top_logprobs = 20;
/// The most drafts that a request can have in a step.
constexpr int max_drafts = 15;

/// What a request's history and options say about one token. A rule lists a token at most once.
struct TokenEdit {
  std::int32_t token = 0;
  std::int32_t output_count = 0;
  bool in_prompt = false;
  bool is_stop = false;
  float bias = 0;  ///< -inf forbids the token
};

/// How to sample one row. Its pointers are to device memory.
struct SampleRule {
  float temperature = 0;
  float min_p = 0;
  std::int32_t top_k = 0;  ///< 0 is off
  float top_p = 1;

  std::uint64_t seed = 0;
  std::int32_t position = 0;  ///< of the token being sampled

  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  const TokenEdit* edits = nullptr;
  std::int32_t num_edits = 0;
  std::int32_t stops_from = 0;  ///< before this position, a stop token cannot be drawn
  /// More output tokens, which the host had not seen when it wrote `edits`.
  const std::int32_t* uncounted = nullptr;
  std::int32_t num_uncounted = 0;
  /// Optional: bit t % 32 of word t / 32 allows token t.
  const std::uint32_t* allowed = nullptr;

  /// If not negative, nothing is drawn and this token is reported: it scores a prompt.
  std::int32_t given_token = -1;
  /// -1 leaves all but `Sample::token` unspecified; else this many alternatives are listed.
  std::int32_t top_logprobs = -1;
};

struct Sample {
  /// The row had a logit that is NaN or +inf, or no token that could be drawn.
  static constexpr std::int32_t failed = -1;
  static constexpr std::int32_t no_draft = -2;

  std::int32_t token;
  std::int32_t draft;  ///< the token that was proposed for this position, as `Ops::end_step` notes
  std::int32_t rank;   ///< 1 + the number of tokens with a larger logit
  float logprob;
  std::int32_t top_tokens[max_top_logprobs];  ///< likeliest first, the lowest id first on a tie
  float top_logprobs[max_top_logprobs];
};

/// Of a request's draws in a step, one more than it has drafts: how many drafts they repeat. The
/// draws after the first that does not were made from a wrong token.
OCTAVO_HOST_DEVICE int count_accepted(const Sample* draws, int drafts) {
  int accepted = 0;
  while (accepted < drafts && draws[accepted].token == draws[accepted].draft) ++accepted;
  return accepted;
}

OCTAVO_HOST_DEVICE bool has_edits(const SampleRule& rule) {
  return rule.num_edits > 0 || rule.num_uncounted > 0 || rule.allowed != nullptr;
}

/// An uncounted token that the rule does not list has an edit with only its id.
OCTAVO_HOST_DEVICE float edited_logit(float logit, TokenEdit edit, const SampleRule& rule) {
  if (edit.is_stop && rule.position < rule.stops_from) return -INFINITY;
  for (int i = 0; i < rule.num_uncounted; ++i) {
    edit.output_count += rule.uncounted[i] == edit.token ? 1 : 0;
  }
  logit += edit.bias;
  if (edit.in_prompt || edit.output_count > 0) {
    logit = logit > 0 ? logit / rule.repetition_penalty : logit * rule.repetition_penalty;
  }
  if (edit.output_count > 0) {
    logit -= rule.presence_penalty + rule.frequency_penalty * static_cast<float>(edit.output_count);
  }
  return logit;
}

OCTAVO_HOST_DEVICE bool is_allowed(const SampleRule& rule, std::int32_t token) {
  return rule.allowed == nullptr || ((rule.allowed[token / 32] >> (token % 32)) & 1) != 0;
}

/// The uniform draw behind one token's noise. It depends on the seed and the position alone, so
/// batching and preemption cannot change it.
OCTAVO_HOST_DEVICE float token_draw(const SampleRule& rule, std::int32_t token) {
  return random_uniform(random_bits(random_bits(rule.seed, 0), rule.position), token);
}

/// The largest of logit + noise is an exact draw from the softmax, and needs no sum or sort.
OCTAVO_HOST_DEVICE float gumbel_noise(float draw) { return -std::log(-std::log(draw)); }

}  // namespace octavo::ops
