#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/submission.h"

namespace octavo::engine {

/// One position, under the model's own distribution: before penalties and temperature.
struct Logprobs {
  std::int32_t token = 0;
  float logprob = 0;
  int rank = 0;                                          ///< 1 for the likeliest token
  std::vector<std::pair<std::int32_t, float>> top = {};  ///< likeliest first

  friend bool operator==(const Logprobs&, const Logprobs&) = default;
};

enum class FinishReason : std::uint8_t { stop, length, abort, error };

/// One new token of a request, or its end, or both.
struct Event {
  RequestId id = 0;
  std::optional<std::int32_t> token = {};  ///< absent with `abort` and `error`
  std::optional<Logprobs> logprobs = {};   ///< of `token`, if asked for
  std::optional<std::int32_t> draft = {};  ///< that was proposed for its place, right or not
  int draft_depth = 0;  ///< the drafts that were proposed with it, and came before it
  std::vector<Logprobs> prompt_logprobs = {};      ///< with the first token; none for position 0
  int num_cached_tokens = 0;                       ///< prompt tokens found in the prefix cache
  double queue_seconds = 0;                        ///< from `add` to the first chunk
  std::optional<FinishReason> finish_reason = {};  ///< set in a request's last event alone
  std::string message = {};                        ///< with `error`
};

struct Stats {
  int running = 0;
  int waiting = 0;
  // These three count frames, which are pages where all layers keep the same tokens.
  int free_pages = 0;
  int cached_pages = 0;
  int held_pages = 0;
  int saved_states = 0;  ///< on the device
  // The same three for the host tier.
  int free_host_pages = 0;
  int cached_host_pages = 0;
  int held_host_pages = 0;
  std::int64_t preemptions = 0;
  std::int64_t prefix_queries = 0;  ///< in prompt tokens
  std::int64_t prefix_hits = 0;     ///< of those, found on the device
  std::int64_t host_queries = 0;    ///< the rest, if there is a host tier
  std::int64_t host_hits = 0;       ///< of those, found there
  // Pages, and frames of states, that were copied to the host and from it.
  std::int64_t host_stores = 0;
  std::int64_t host_loads = 0;
  std::int64_t host_waits = 0;  ///< times that a request sat out until such a copy was done
  std::int64_t steps = 0;
  std::int64_t computed_tokens = 0;  ///< recomputed ones count again
  /// Steps that passed `target_itl_ms` although they could not have been smaller.
  std::int64_t steps_too_slow = 0;
  std::int64_t drafted_decodes = 0;  ///< those that verified any drafts
  std::int64_t drafts = 0;           ///< that they verified
  /// Of those, by their place among their decode's.
  std::array<std::int64_t, ops::max_drafts> accepted_drafts = {};
};

}  // namespace octavo::engine
