#include "engine/pager.h"

#include <limits>
#include <utility>

namespace octavo::engine {

Pager::Pager(const EngineConfig& config, const model::CacheGroups& groups, PoolSize size)
    : capacity_(config, groups, size.frames),
      page_size_(groups.page_size),
      state_parts_(groups.state_parts),
      has_windows_(groups.paged.back().window > 0),
      has_chunks_(config.enable_chunked_prefill),
      caches_prefixes_(config.enable_prefix_caching),
      store_(groups, size, config.prefix_hash) {}

Hit Pager::look_up(Request& request) const {
  request.cache.landmarks = Landmarks(request.prompt_length, page_size_);
  return shares(request) ? find_hit(request, store_.tree(), capacity_) : Hit{};
}

Pager::Verdict Pager::admit(Request& request, const Hit& hit, int spare, std::int64_t max_tokens) {
  const FramePool& pool = store_.pool();
  const Demand demand = demand_of(request, hit, store_, capacity_);
  int frames = demand.fresh + (num_admitted_ > 0 ? capacity_.headroom() : 0);
  for (const FrameId frame : demand.shared) frames += pool.is_held(frame) ? 0 : 1;
  if (frames + spare > pool.num_available()) {
    request.wait.frames = frames;
    if (num_admitted_ > 0 || request.is_solitary) return Verdict::no_room;
    request.is_solitary = true;
    return admit(request, look_up(request), spare, max_tokens);
  }
  if (request.length() - hit.pages() * page_size_ > max_tokens) return Verdict::too_long;
  ++num_admitted_;
  request.cache.tables.resize(num_groups());
  resume(request, hit);
  if (state_parts_ > 0) request.cache.state = store_.allocate_state();
  add_pages(request);
  return Verdict::admitted;
}

int Pager::most_beside(const Request& request, const Hit& hit,
                       std::span<const std::shared_ptr<Request>> others, int spare) const {
  const Demand demand = demand_of(request, hit, store_, capacity_);
  int room = store_.pool().size() - demand.fresh - capacity_.headroom() - spare;
  std::vector<bool> is_counted(store_.pool().num_used());
  const auto count = [&](FrameId frame) {
    if (!is_counted[frame]) --room;
    is_counted[frame] = true;
  };
  std::ranges::for_each(demand.shared, count);
  int most = 0;
  for (; most < std::ssize(others); ++most) {
    for_each_frame(others[most]->cache, store_, count);
    if (room < 0) break;
  }
  return most;
}

bool Pager::can_lead(const Request& request, int position) const {
  if (!shares(request) || request.cache.computed >= position) return false;
  if (state_parts_ == 0) return true;
  // A state is saved only where a chunk ends.
  const bool is_landmark = request.cache.landmarks.next(position - 1) == position;
  return has_chunks_ && (request.scheduled < position || is_landmark);
}

void Pager::skip_cached(Request& request) {
  if (!shares(request) || request.scheduled != request.cache.entered * page_size_) return;
  resume(request, find_hit(request, store_.tree(), capacity_));
}

void Pager::resume(Request& request, const Hit& hit) {
  if (hit.nodes.empty()) return;
  Holdings& held = request.cache;
  PrefixTree& tree = store_.tree();
  const int start = held.entered;
  held.entered += hit.pages();
  request.scheduled = held.computed = held.entered * page_size_;
  held.covered = std::max(held.covered, held.computed);
  move_windows(held, held.computed);
  for (int group = 0; group < num_groups(); ++group) {
    PageTable& table = held.tables[group];
    for (int index = std::max(start, table.first); index < held.entered; ++index) {
      share(table, group, index, tree.page(hit.nodes[index - start], group));
    }
  }
  favour_windows(held, held.computed);
  tree.pin(hit.nodes.back());
  tree.unpin(std::exchange(held.node, hit.nodes.back()));
  if (state_parts_ > 0) resume_state(held);
}

bool Pager::add_pages(Request& request) {
  Holdings& held = request.cache;
  held.covered = std::numeric_limits<int>::max();
  for (int group = 0; group < num_groups(); ++group) {
    std::vector<PageId>& pages = held.tables[group].pages;
    const int first = held.tables[group].first;
    const int end = capacity_.end_page(group, first, request.length());
    while (std::ssize(pages) < end) {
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
  tree.unpin(std::exchange(held.node, tree.pin(key_of(request, index, held.node, page_size_))));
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
  release_states(held);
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
