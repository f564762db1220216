#include "engine/pager.h"

#include <limits>
#include <utility>

#include "core/integer.h"

namespace octavo::engine {
namespace {

bool is_landmark(const Landmarks& landmarks, int begin, int end) {
  return landmarks.next(begin) == end || landmarks.periodic(begin, end) == end;
}

}  // namespace

Pager::Pager(const EngineConfig& config, const model::CacheGroups& groups, PoolSize size)
    : capacity_(config, groups, size.frames),
      page_size_(groups.page_size),
      state_parts_(groups.state_parts),
      has_windows_(groups.paged.back().window > 0),
      has_chunks_(config.enable_chunked_prefill),
      caches_prefixes_(config.enable_prefix_caching),
      store_(groups, size, config.prefix_hash) {}

bool Pager::admit(Request& request, int max_tokens) {
  Holdings& held = request.cache;
  held.landmarks = Landmarks(request.prompt_length, page_size_);
  const Hit hit = find_hit(request);
  const int headroom = num_admitted_ > 0 ? capacity_.headroom() : 0;
  if (frames_to_admit(request, hit) + headroom > store_.pool().num_available()) {
    if (num_admitted_ > 0 || request.is_solitary) return false;
    request.is_solitary = true;
    return admit(request, max_tokens);
  }
  if (request.length() - std::ssize(hit) * page_size_ > max_tokens) return false;
  ++num_admitted_;
  held.tables.resize(num_groups());
  resume(request, hit);
  if (state_parts_ > 0) held.state = store_.allocate_state();
  return add_pages(request);
}

void Pager::skip_cached(Request& request) {
  if (request.scheduled == request.cache.entered * page_size_) resume(request, find_hit(request));
}

PageKey Pager::key_of(const Request& request, int index, NodeId parent) const {
  // The first page's salt reaches the others through their parents.
  return {.parent = parent,
          .tokens = std::span(request.tokens).subspan(index * page_size_, page_size_),
          .salt = index == 0 ? request.cache_salt : std::string_view()};
}

int Pager::end_page(const Request& request, int group, int first) const {
  return first +
         std::min(ceil_div(request.length(), page_size_) - first, capacity_.max_pages(group));
}

Pager::Hit Pager::find_hit(Request& request) const {
  Hit nodes;
  if (!shares(request)) return nodes;
  const PrefixTree& tree = store_.tree();
  const int start = request.cache.entered;
  std::vector<int> last_gone(num_groups(), -1);
  int resumable = start;
  int index = start;
  for (NodeId node = request.cache.node; index < request.first_needed() / page_size_; ++index) {
    node = tree.find(key_of(request, index, node));
    if (node == absent) break;
    nodes.push_back(node);
    bool can_resume = state_parts_ == 0 || tree.state(node) != absent;
    for (int group = 0; group < num_groups(); ++group) {
      if (tree.page(node, group) == absent) last_gone[group] = index;
      can_resume &= last_gone[group] < capacity_.first_page(group, (index + 1) * page_size_);
    }
    if (can_resume) resumable = index + 1;
  }
  request.cache.landmarks.note_parting(index * page_size_, resumable * page_size_);
  nodes.resize(resumable - start);
  return nodes;
}

int Pager::frames_to_admit(const Request& request, const Hit& hit) const {
  const auto found = static_cast<int>(hit.size());
  int frames = state_parts_;
  if (state_parts_ > 0 && found > 0 && !store_.is_state_held(store_.tree().state(hit.back()))) {
    frames += state_parts_;
  }
  for (int group = 0; group < num_groups(); ++group) {
    const int first = capacity_.first_page(group, found * page_size_);
    FrameId last = absent;
    for (const NodeId node : std::span(hit).subspan(first)) {
      const FrameId frame = store_.frame_of(group, store_.tree().page(node, group));
      if (std::exchange(last, frame) != frame && !store_.pool().is_held(frame)) ++frames;
    }
    frames += ceil_div(end_page(request, group, first) - found,
                       capacity_.groups().paged[group].pages_per_frame);
  }
  return frames;
}

void Pager::resume(Request& request, const Hit& hit) {
  if (hit.empty()) return;
  Holdings& held = request.cache;
  PrefixTree& tree = store_.tree();
  const int start = held.entered;
  held.entered += static_cast<int>(hit.size());
  request.scheduled = held.computed = held.entered * page_size_;
  held.covered = std::max(held.covered, held.computed);
  move_windows(held, held.computed);
  for (int group = 0; group < num_groups(); ++group) {
    PageTable& table = held.tables[group];
    for (int index = std::max(start, table.first); index < held.entered; ++index) {
      share(table, group, index, tree.page(hit[index - start], group));
    }
  }
  favour_windows(held, held.computed);
  tree.pin(hit.back());
  tree.unpin(std::exchange(held.node, hit.back()));
  if (state_parts_ == 0) return;
  const StateId saved = tree.state(held.node);
  store_.hold_state(saved);
  store_.confirm_state(saved);
  store_.release_state(std::exchange(held.source, saved));
}

bool Pager::add_pages(Request& request) {
  Holdings& held = request.cache;
  held.covered = std::numeric_limits<int>::max();
  for (int group = 0; group < num_groups(); ++group) {
    std::vector<PageId>& pages = held.tables[group].pages;
    const int first = held.tables[group].first;
    for (const int end = end_page(request, group, first); std::ssize(pages) < end;) {
      const PageId page =
          store_.allocate_page(group, std::ssize(pages) > first ? pages.back() : absent);
      if (page == absent) break;
      pages.push_back(page);
    }
    held.covered = std::min(held.covered, static_cast<int>(pages.size()) * page_size_);
  }
  // A prompt's chunk in flight will soon move the windows on, and give pages back.
  const bool can_wait = has_windows_ && request.scheduled - held.computed > 1;
  return held.covered > request.scheduled || can_wait;
}

void Pager::pass_state_on(Chunk& chunk) {
  const Request& request = *chunk.request;
  Holdings& held = chunk.request->cache;
  if (cuts_chunks(request)) {
    if (const int place = held.landmarks.periodic(chunk.begin, chunk.end)) chunk.end = place;
  }
  if (held.source != absent) chunk.state_read = store_.frames_of(held.source);
  chunk.state_written = store_.frames_of(held.state);
  if (held.source != held.state) {
    if (held.source != absent) held.in_flight.push_back({held.source, chunk.end});
    store_.hold_state(held.state);
    held.source = held.state;
  }

  if (chunk.end % page_size_ != 0 || !shares(request)) return;
  const bool at_landmark = is_landmark(held.landmarks, chunk.begin, chunk.end);
  if (!at_landmark && chunk.end < request.prompt_length) return;
  // Saving is optional, and should cause no preemption. All answers may get here in the same step,
  // and each then needs a new page.
  const int margin = state_parts_ + (at_landmark ? 0 : num_admitted_);
  if (store_.pool().num_available() < state_parts_ + margin) return;
  // The state stays as this chunk leaves it, and the next chunk writes a new one.
  held.in_flight.push_back({.state = held.state, .until = chunk.end, .saves = true});
  held.state = store_.allocate_state();
}

void Pager::commit(Request& request, int computed) {
  Holdings& held = request.cache;
  const int before = std::exchange(held.computed, computed);
  const bool has_filled_page = computed - before > computed % page_size_;
  if (!has_filled_page && held.in_flight.empty()) return;
  if (shares(request)) {
    while (held.entered < computed / page_size_) enter_next_page(request);
    const Landmarks& landmarks = held.landmarks;
    for (int place = landmarks.next(before); place <= computed; place = landmarks.next(place)) {
      favour_windows(held, place);
    }
    favour_windows(held, landmarks.periodic(before, computed));
  }
  settle_states(request, before);
  // Not from `computed` itself: should the request end here, the next one resumes between pages.
  move_windows(held, computed / page_size_ * page_size_);
}

void Pager::enter_next_page(Request& request) {
  Holdings& held = request.cache;
  PrefixTree& tree = store_.tree();
  const int index = held.entered++;
  tree.unpin(std::exchange(held.node, tree.pin(key_of(request, index, held.node))));
  for (int group = 0; group < num_groups(); ++group) {
    if (const PageId twin = tree.page(held.node, group); twin != absent) {
      share(held.tables[group], group, index, twin);
    } else {
      store_.enter_page(group, held.tables[group].pages[index], held.node);
    }
  }
}

void Pager::share(PageTable& table, int group, int index, PageId page) {
  store_.hold_page(group, page);
  if (index == std::ssize(table.pages)) {
    table.pages.push_back(page);
  } else {
    store_.release_page(group, std::exchange(table.pages[index], page));
  }
}

void Pager::settle_states(Request& request, int before) {
  Holdings& held = request.cache;
  while (!held.in_flight.empty() && held.in_flight.front().until <= held.computed) {
    const StateInFlight done = held.in_flight.front();
    held.in_flight.erase(held.in_flight.begin());
    if (done.saves) save_state(held, done.state, is_landmark(held.landmarks, before, done.until));
    store_.release_state(done.state);
  }
}

void Pager::save_state(Holdings& held, StateId state, bool at_landmark) {
  const PrefixTree& tree = store_.tree();
  if (const StateId twin = tree.state(held.node); twin == absent) {
    store_.save_state(state, held.node, /*is_provisional=*/!at_landmark);
  } else {
    store_.hold_state(twin);  // so that it counts as just used
    if (at_landmark) store_.confirm_state(twin);
    store_.release_state(twin);
  }
  const NodeId last = std::exchange(held.last_saved, held.node);
  if (last != absent && tree.state(last) != absent) store_.withdraw_state(tree.state(last));
}

void Pager::favour_windows(const Holdings& held, int position) {
  for (int group = 0; group < num_groups(); ++group) {
    if (capacity_.groups().paged[group].window == 0) continue;
    const PageTable& table = held.tables[group];
    for (int index = capacity_.first_page(group, position); index < position / page_size_;
         ++index) {
      store_.favour_page(group, table.pages[index]);
    }
  }
}

void Pager::move_windows(Holdings& held, int position) {
  for (int group = 0; group < num_groups(); ++group) {
    PageTable& table = held.tables[group];
    const int first = capacity_.first_page(group, position);
    for (int index = table.first; index < std::min<int>(first, table.pages.size()); ++index) {
      store_.release_page(group, table.pages[index]);
    }
    table.first = first;
    if (std::ssize(table.pages) < first) table.pages.resize(first, absent);
  }
}

void Pager::release(Request& request) {
  Holdings& held = request.cache;
  request.scheduled = 0;
  if (held.tables.empty()) return;
  --num_admitted_;
  // What is released first is evicted first: states and windows, and then the full pages from last
  // to first. So nothing outlives the prefix without which it is useless.
  if (held.last_saved != absent) {
    const StateId last = store_.tree().state(held.last_saved);
    if (last != absent) store_.confirm_state(last);
  }
  for (const StateInFlight& each : held.in_flight) store_.release_state(each.state);
  store_.release_state(held.source);
  store_.release_state(held.state);
  favour_windows(held, held.entered * page_size_);
  for (int group = num_groups() - 1; group >= 0; --group) {
    PageTable& table = held.tables[group];
    for (; std::ssize(table.pages) > table.first; table.pages.pop_back()) {
      store_.release_page(group, table.pages.back());
    }
  }
  store_.tree().unpin(held.node);
  held = {};
}

}  // namespace octavo::engine
