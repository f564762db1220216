#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "engine/config.h"
#include "engine/pager.h"
#include "engine/review.h"

namespace octavo::engine {

/// The requests that run and those that wait, and the rules for who starts.
///
/// Both lists are in *order*: by priority, and then by arrival. Requests start in that order, with
/// two exceptions:
///
/// - A *follower* waits for a running request, its *leader*, to compute the prefix that they share.
///   A seat and frames are kept for it, and those behind it go ahead.
/// - While a request waits for the frames of earlier ones, later ones that fit may *pass* it. That
///   ends once only later ones are in its way, and these get `EngineConfig::grace_steps` to finish.
///
/// Judging a request reads its cached prefix, and may count all that the others hold. So one that
/// was refused is judged again only in a `Review`, or once the frames that it needed are free.
class Queue {
 public:
  using Requests = std::vector<std::shared_ptr<Request>>;

  Queue(const EngineConfig& config, Pager& pager);

  const Requests& running() const { return running_; }
  int num_waiting() const { return static_cast<int>(waiting_.size()); }

  void add(std::shared_ptr<Request> request);
  /// Its state says which list has it.
  void remove(const Request& request);
  /// Makes the last running request wait again. The caller takes back what it holds.
  Request& demote_last();

  /// Begins a round of scheduling, after so many `steps`. Returns a count if the first waiting
  /// request is owed its start ahead of later ones that run: it fits once so many of the last have
  /// been preempted. It must then be admitted before the others take new pages.
  std::optional<int> begin_round(std::int64_t steps);
  /// Starts the requests that may start, with at most `max_tokens` to run among them. Call it once
  /// in a round.
  void admit(std::int64_t max_tokens = std::numeric_limits<std::int64_t>::max());

 private:
  /// What is kept for the followers that are ahead of a request.
  struct Kept {
    int seats = 0;
    int frames = 0;
  };

  /// Whether the request is still a follower. If so, its needs are added to `kept`.
  bool keep_for(Request& request, Kept& kept);
  /// Makes it the follower of the running request that saves it most, if that is worth the wait.
  bool choose_leader(Request& request, const Hit& hit) const;
  int free_seats(const Kept& kept) const;

  Pager& pager_;
  int max_running_;
  int page_size_;
  int grace_steps_;
  /// A prompt that only begins like another follows it if that saves so many tokens.
  int least_saving_;
  std::int64_t arrivals_ = 0;
  std::int64_t round_ = 0;
  Review review_;
  std::ptrdiff_t prefilling_ = 0;  ///< requests, when the round began
  Requests running_;
  std::deque<std::shared_ptr<Request>> waiting_;
};

}  // namespace octavo::engine
