#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/constraint.h"
#include "engine/event.h"
#include "engine/holdings.h"
#include "engine/submission.h"
#include "engine/token_edits.h"
#include "ops/sampling.h"

namespace octavo::engine {

struct Request;

/// What the `Queue` knows of a request while it waits.
struct Wait {
  std::optional<std::int64_t> preempted_in = {};  ///< a round of scheduling
  std::weak_ptr<const Request> leader = {};       ///< the running request that it follows, if any
  int shared = 0;  ///< the tokens that it waits for the leader to compute
  int frames = 0;  ///< what it needed when it last found no room
  /// The step from which the later requests in its way are preempted.
  std::optional<std::int64_t> due = {};
};

/// Counts of drafts that were right, and of all that were judged. Older ones fade.
struct Acceptance {
  double hits = 0;
  double trials = 0;

  void note(int new_hits, int new_trials, double memory) {
    hits = memory * hits + new_hits;
    trials = memory * trials + new_trials;
  }
};

/// A submission on its way through the engine: a token list, and a count of tokens computed.
struct Request {
  enum class State : std::uint8_t { waiting, prefilling, decoding, finished };

  static constexpr std::int32_t placeholder = -1;

  /// Throws `InvalidArgument`, naming the cause, if `submission` is malformed or can never run.
  Request(Submission submission, const RequestLimits& limits);

  int length() const { return static_cast<int>(tokens.size()); }
  /// The tokens before the placeholders.
  int known() const { return length() - pending; }
  int remaining() const { return length() - scheduled; }
  bool is_running() const { return state == State::prefilling || state == State::decoding; }
  /// The least starts first, and is preempted last.
  std::pair<std::int64_t, std::int64_t> order() const { return {priority, number}; }
  /// The tokens before this position need not run if the cache has them. The others need logits.
  int first_needed() const { return scored < to_score ? scored : length() - 1; }
  /// Whether a decode that is scheduled now is likely to have its mask in time.
  bool expects_mask() const;

  /// Takes the log-probabilities of the next prompt tokens.
  void score_prompt(std::span<const ops::Sample> samples);
  void add_placeholders(int count);
  void drop_placeholders(int count) { add_placeholders(-count); }
  /// Puts `sample` in place of the first placeholder.
  Event accept(const ops::Sample& sample);
  /// The last event of a request that ends without a token.
  Event ending(FinishReason reason, std::string message = {}) const;

  RequestId id;
  SamplingParams params;
  std::string cache_salt;
  std::int64_t priority;
  std::int64_t number = 0;  ///< counts arrivals
  int prompt_length;
  int max_length;  ///< of `tokens`: what max_tokens, the model and the cache all allow
  TokenEdits edits;
  Mask allowed;                            ///< empty allows all
  std::shared_ptr<Constraint> constraint;  ///< null without a grammar

  /// The prompt, the output, and a `placeholder` for each draw that is still in flight.
  std::vector<std::int32_t> tokens;
  int pending = 0;  ///< placeholders
  State state = State::waiting;
  int scheduled = 0;  ///< tokens that are in the cache once the steps in flight have run, at most
  Holdings cache;
  Wait wait;
  /// Set if it did not fit even alone, because shared pages and states took more frames than its
  /// own would. From then on it neither uses nor fills the prefix tree, and so is sure to fit.
  bool is_solitary = false;
  std::optional<int> seat;     ///< from its first chunk until it ends or is preempted
  bool has_saved_row = false;  ///< a draw waits for a late mask, and its seat keeps its row
  int proposed = 0;            ///< the drafts that its last chunk asked for
  Acceptance acceptance;
  std::optional<int> num_cached_tokens;  ///< set by the first chunk
  std::chrono::steady_clock::time_point arrival = std::chrono::steady_clock::now();
  std::chrono::duration<double> queued{};  ///< until the first chunk

  int to_score;    ///< prompt positions whose next token gets a log-probability
  int scored = 0;  ///< of those, how many have been scheduled
  std::vector<Logprobs> prompt_logprobs;
};

}  // namespace octavo::engine
