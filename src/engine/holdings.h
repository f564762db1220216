#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/cache_store.h"
#include "engine/landmarks.h"

namespace octavo::engine {

/// One request's pages in one group.
struct PageTable {
  std::vector<PageId> pages = {};  ///< by position / page size
  int first = 0;                   ///< those before it are behind the window, and no longer held
};

/// A state that a step in flight reads or saves, and that is held until that step is committed.
struct StateInFlight {
  StateId state = absent;
  int until = 0;       ///< the end of the request's chunk in that step
  bool saves = false;  ///< it then enters the prefix tree
};

/// What a running request has of the cache. Only the `Pager` changes it.
struct Holdings {
  int covered = 0;                     ///< tokens that have a slot in every group
  int computed = 0;                    ///< tokens that were skipped, or whose steps are committed
  std::vector<PageTable> tables = {};  ///< [groups]
  int seated = 0;                      ///< entries of each table that its seat has
  int remembered = 0;                  ///< tokens of its prompt that have been sent to its seat
  int entered = 0;                     ///< pages that are in the prefix tree
  NodeId node = absent;                ///< of the last of those; it is pinned
  Landmarks landmarks = {};

  StateId state = absent;   ///< what its next chunk writes
  StateId source = absent;  ///< what that chunk reads: `state`, a saved state, or none for zeros
  std::vector<StateInFlight> in_flight = {};
  /// Where it last saved a state. Away from landmarks, the next save replaces that one.
  NodeId last_saved = absent;

  Holds on_host = {};              ///< copies of its pages and states
  int from_host = 0;               ///< the tokens that it skipped only thanks to the host tier
  std::int64_t awaited_batch = 0;  ///< of transfers; it cannot run until that has finished
};

/// Calls `visit` with the frame of each page and each part of a state. Frames may repeat.
template <class Visit>
void for_each_frame(const Holdings& held, const CacheStore& store, Visit visit) {
  for (int group = 0; group < std::ssize(held.tables); ++group) {
    const PageTable& table = held.tables[group];
    for (const PageId page : std::span(table.pages).subspan(table.first)) {
      visit(store.frame_of(group, page));
    }
  }
  const auto visit_state = [&](StateId state) {
    if (state == absent) return;
    for (const FrameId frame : store.frames_of(state)) visit(frame);
  };
  visit_state(held.state);
  visit_state(held.source);
  for (const StateInFlight& each : held.in_flight) visit_state(each.state);
}

}  // namespace octavo::engine
