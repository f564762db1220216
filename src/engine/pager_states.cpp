// The pager's part for models with states: which one each chunk reads and writes, and which are
// saved.

#include <utility>

#include "engine/pager.h"

namespace octavo::engine {

void Pager::take_new_state(Holdings& held) {
  held.state = store_.allocate_state();
  for (const FrameId frame : store_.frames_of(held.state)) host_.await_writing(held, frame);
}

void Pager::resume_state(Holdings& held) {
  const StateId saved = store_.state_at(held.node);
  store_.hold_state(saved);
  store_.confirm_state(saved);
  for (const FrameId frame : store_.frames_of(saved)) host_.await_reading(held, frame);
  host_.keep_state(held, held.node);
  store_.release_state(std::exchange(held.source, saved));
}

void Pager::pass_state_on(Chunk& chunk) {
  const Request& request = *chunk.request;
  Holdings& held = chunk.request->cache;
  if (cuts_chunks(request) && chunk.is_exact()) {
    if (const int place = held.landmarks.periodic(chunk.begin, chunk.end)) chunk.end = place;
  }
  if (held.source != absent) chunk.state_read = store_.frames_of(held.source);
  chunk.state_written = store_.frames_of(held.state);
  if (held.source != held.state) {
    if (held.source != absent) held.in_flight.push_back({held.source, chunk.end - chunk.drafts});
    store_.hold_state(held.state);
    held.source = held.state;
  }

  if (chunk.end % page_size_ != 0 || !chunk.is_exact() || !shares(request)) return;
  const bool at_landmark = held.landmarks.ends_chunk(chunk.begin, chunk.end);
  if (!at_landmark && chunk.end < request.prompt_length) return;
  // Saving is optional, and should cause no preemption. All answers may get here in the same step,
  // and each then needs a new page.
  const int margin = state_parts_ + (at_landmark ? 0 : num_admitted_);
  if (store_.pool().num_available() < state_parts_ + margin) return;
  // The state stays as this chunk leaves it, and the next chunk writes a new one.
  held.in_flight.push_back({.state = held.state, .until = chunk.end, .saves = true});
  take_new_state(held);
}

void Pager::settle_states(Request& request, int before) {
  Holdings& held = request.cache;
  while (!held.in_flight.empty() && held.in_flight.front().until <= held.computed) {
    const StateInFlight done = held.in_flight.front();
    held.in_flight.erase(held.in_flight.begin());
    if (done.saves) save_state(held, done.state, held.landmarks.ends_chunk(before, done.until));
    store_.release_state(done.state);
  }
}

void Pager::save_state(Holdings& held, StateId state, bool at_landmark) {
  if (const StateId twin = store_.state_at(held.node); twin == absent) {
    store_.save_state(state, held.node, /*is_provisional=*/!at_landmark);
  } else {
    store_.hold_state(twin);  // so that it counts as just used
    if (at_landmark) store_.confirm_state(twin);
    store_.release_state(twin);
  }
  if (at_landmark) host_.keep_state(held, held.node);
  if (const StateId last = last_saved_state(held); last != absent) store_.withdraw_state(last);
  held.last_saved = held.node;
}

StateId Pager::last_saved_state(const Holdings& held) const {
  return held.last_saved == absent ? absent : store_.state_at(held.last_saved);
}

void Pager::release_states(Holdings& held) {
  if (const StateId last = last_saved_state(held); last != absent) {
    store_.confirm_state(last);
    host_.keep_state(held, held.last_saved);
  }
  for (const StateInFlight& each : held.in_flight) store_.release_state(each.state);
  store_.release_state(held.source);
  store_.release_state(held.state);
}

}  // namespace octavo::engine
