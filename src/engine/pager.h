#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>

#include "engine/cache_store.h"
#include "engine/capacity.h"
#include "engine/config.h"
#include "engine/hit.h"
#include "engine/host_tier.h"
#include "engine/step.h"

namespace octavo::engine {

/// Gives requests their pages and states, sharing those of equal prefixes.
///
/// What a step uses is not released while that step is being scheduled, but may be once it is in
/// flight: the next user is in a later step, and steps run in order.
class Pager {
 public:
  enum class Verdict : std::uint8_t { admitted, no_room, too_long };

  Pager(const EngineConfig& config, const model::CacheGroups& groups, PoolSize size,
        int host_frames);

  const CacheStore& store() const { return store_; }
  const HostTier& host() const { return host_; }
  /// To take its transfers, and to say which have finished.
  HostTier& host() { return host_; }
  const Capacity& capacity() const { return capacity_; }
  /// Whether the request uses and fills the prefix tree.
  bool shares(const Request& request) const { return caches_prefixes_ && !request.is_solitary; }

  // In pager_admission.cpp, up to `lead`.
  /// What either tier has for a request that holds nothing.
  Hit look_up(Request& request) const;
  /// Gives such a request a state and pages for all its tokens, or in a window group for the first
  /// of them, and skips its hit. It gives nothing if that would leave fewer than `spare` frames
  /// available, or more than `max_tokens` to run.
  Verdict admit(Request& request, const Hit& hit, int spare, std::int64_t max_tokens);
  /// How many of the running requests, from the first, could stay if it were to be admitted.
  int most_beside(const Request& request, const Hit& hit,
                  std::span<const std::shared_ptr<Request>> others, int spare) const;

  /// Whether a running request has yet to reach `position`, and could leave there all that another
  /// needs to resume.
  bool can_lead(const Request& request, int position) const;
  /// Has it do so.
  static void lead(Request& request, int position) { request.cache.landmarks.await(position); }

  /// Skips what others have put on the device since the request was admitted.
  void skip_cached(Request& request);
  /// Adds the pages that the request's tokens still lack, as far as its windows reach. Returns
  /// false if they run out, and the request can neither run nor wait for its window to move on.
  bool grow(Request& request) {
    return request.length() <= request.cache.covered || add_pages(request, request.length());
  }
  /// Adds pages for so many more tokens, unless that might cost another request a page.
  void grow_ahead(Request& request, int tokens);
  /// The most drafts that the request's next decode may have.
  int draft_room(const Request& request) const;
  /// The most tokens that the request's next chunk may have: none while it waits for a transfer.
  int runnable(const Request& request) const {
    if (!host_.is_ready(request.cache)) return 0;
    const int end = std::min(request.length(), request.cache.covered);
    const int stop = cuts_chunks(request) ? request.cache.landmarks.next(request.scheduled) : end;
    return std::min(end, stop) - request.scheduled;
  }
  /// Names the states that a new chunk reads and writes, and the pages that its seat lacks. It may
  /// end the chunk a little sooner, at a place where its state can be saved.
  void assign(Chunk& chunk);
  /// Notes that the first `computed` tokens have run: enters their full pages and saved states in
  /// the prefix tree, and gives back the pages that are now behind a window.
  void commit(Request& request, int computed);
  void release(Request& request);

 private:
  bool cuts_chunks(const Request& request) const {
    return state_parts_ > 0 && has_chunks_ && shares(request);
  }
  int num_groups() const { return static_cast<int>(capacity_.groups().paged.size()); }
  bool has_window(int group) const { return capacity_.groups().paged[group].window > 0; }

  void resume(Request& request, const Hit& hit);
  bool add_pages(Request& request, int tokens);
  void enter_next_page(Request& request);
  /// Exchanges a request's page for an equal one, or adds that to its table.
  void share(Holdings& held, int group, int index, PageId page);
  /// Has the pages that a request needs to resume at `position` evicted last, and copied to the
  /// host. They must be entered.
  void favour_windows(Holdings& held, int position);
  /// Gives back the pages that no token at or after `position` sees.
  void move_windows(Holdings& held, int position);

  // In pager_states.cpp.
  void take_new_state(Holdings& held);
  /// Has the next chunk read the state of the request's last node.
  void resume_state(Holdings& held);
  void pass_state_on(Chunk& chunk);
  /// Ends the holds of the chunk that began at `before`, and has just been committed.
  void settle_states(Request& request, int before);
  void save_state(Holdings& held, StateId state, bool at_landmark);
  /// `absent` if it has saved none, or that has been evicted.
  StateId last_saved_state(const Holdings& held) const;
  void release_states(Holdings& held);

  Capacity capacity_;
  int page_size_;
  bool has_drafter_;  ///< whose proposals take slots
  int state_parts_;
  bool has_windows_;
  bool has_chunks_;
  bool caches_prefixes_;
  PrefixTree tree_;
  CacheStore store_;  ///< the device's
  HostTier host_;
  int num_admitted_ = 0;
};

}  // namespace octavo::engine
