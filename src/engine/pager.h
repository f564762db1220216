#pragma once

#include <algorithm>
#include <vector>

#include "engine/cache_store.h"
#include "engine/capacity.h"
#include "engine/config.h"
#include "engine/step.h"

namespace octavo::engine {

/// Gives requests their pages and states, sharing those of equal prefixes.
///
/// What a step uses is not released while that step is being scheduled, but may be once it is in
/// flight: the next user is in a later step, and steps run in order.
class Pager {
 public:
  Pager(const EngineConfig& config, const model::CacheGroups& groups, PoolSize size);

  const CacheStore& store() const { return store_; }

  /// Gives a request that holds nothing a state and pages for all its tokens, or in a window group
  /// for the first of them, and skips its cached prefix. Returns false, and gives nothing, if they
  /// do not fit or more than `max_tokens` would be left to run.
  bool admit(Request& request, int max_tokens);
  /// Skips what others have put in the prefix tree since the request was admitted.
  void skip_cached(Request& request);
  /// Adds the pages that the request's tokens still lack, as far as its windows reach. Returns
  /// false if they run out, and the request can neither run nor wait for its window to move on.
  bool grow(Request& request) {
    return request.length() <= request.cache.covered || add_pages(request);
  }
  /// The most tokens that the request's next chunk may have.
  int runnable(const Request& request) const {
    const int end = std::min(request.length(), request.cache.covered);
    const int stop = cuts_chunks(request) ? request.cache.landmarks.next(request.scheduled) : end;
    return std::min(end, stop) - request.scheduled;
  }
  /// Names the states that a new chunk reads and writes. It may end the chunk a little sooner, at a
  /// place where its state can be saved.
  void assign_states(Chunk& chunk) {
    if (state_parts_ > 0 && chunk.tokens() > 0) pass_state_on(chunk);
  }
  /// Notes that the first `computed` tokens have run: enters their full pages and saved states in
  /// the prefix tree, and gives back the pages that are now behind a window.
  void commit(Request& request, int computed);
  void release(Request& request);

 private:
  /// The nodes that continue a request's entered pages, up to the last that every group can resume.
  using Hit = std::vector<NodeId>;

  bool shares(const Request& request) const { return caches_prefixes_ && !request.is_solitary; }
  bool cuts_chunks(const Request& request) const {
    return state_parts_ > 0 && has_chunks_ && shares(request);
  }
  int num_groups() const { return static_cast<int>(capacity_.groups().paged.size()); }
  PageKey key_of(const Request& request, int index, NodeId parent) const;
  /// The end of the pages that a request should hold in a group, if they begin at `first`.
  int end_page(const Request& request, int group, int first) const;

  /// It also notes where the request parts from what is cached.
  Hit find_hit(Request& request) const;
  /// At least as many as `admit` takes.
  int frames_to_admit(const Request& request, const Hit& hit) const;
  void resume(Request& request, const Hit& hit);
  bool add_pages(Request& request);
  void pass_state_on(Chunk& chunk);

  void enter_next_page(Request& request);
  /// Exchanges a request's page for an equal one, or adds that to its table.
  void share(PageTable& table, int group, int index, PageId page);
  /// Ends the holds of the chunk that began at `before`, and has just been committed.
  void settle_states(Request& request, int before);
  void save_state(Holdings& held, StateId state, bool at_landmark);
  /// Has the pages that a request needs to resume at `position` evicted last. They must be entered.
  void favour_windows(const Holdings& held, int position);
  /// Gives back the pages that no token at or after `position` sees.
  void move_windows(Holdings& held, int position);

  Capacity capacity_;
  int page_size_;
  int state_parts_;
  bool has_windows_;
  bool has_chunks_;
  bool caches_prefixes_;
  CacheStore store_;
  int num_admitted_ = 0;
};

}  // namespace octavo::engine
