#include "engine/pager.h"

#include <limits>
#include <utility>

namespace octavo::engine {

Pager::Pager(const EngineConfig& config, const model::CacheGroups& groups, PoolSize size,
             int host_frames)
    : capacity_(config, groups, size.frames),
      page_size_(groups.page_size),
      has_drafter_(config.speculation.drafter.has_value()),
      state_parts_(groups.state_parts),
      has_windows_(groups.paged.back().window > 0),
      has_chunks_(config.enable_chunked_prefill),
      caches_prefixes_(config.enable_prefix_caching),
      tree_(config.prefix_hash, num_groups()),
      store_(groups, size, tree_, Tier::device),
      host_(groups, host_frames, store_) {}

void Pager::skip_cached(Request& request) {
  if (!shares(request) || request.scheduled != request.cache.entered * page_size_) return;
  resume(request, find_hit(request, tree_, capacity_, Tier::device));
}

void Pager::resume(Request& request, const Hit& hit) {
  if (hit.nodes.empty()) return;
  Holdings& held = request.cache;
  const int start = held.entered;
  held.entered += hit.pages();
  request.scheduled = held.computed = held.entered * page_size_;
  held.covered = std::max(held.covered, held.computed);
  move_windows(held, held.computed);
  for (int group = 0; group < num_groups(); ++group) {
    for (int index = std::max(start, held.tables[group].first); index < held.entered; ++index) {
      const PageId page = store_.page_at(hit.nodes[index - start], group);
      share(held, group, index, page);
      if (!has_window(group)) host_.keep_page(held, group, page);
    }
  }
  favour_windows(held, held.computed);
  tree_.pin(hit.nodes.back());
  tree_.unpin(std::exchange(held.node, hit.nodes.back()));
  if (state_parts_ > 0) resume_state(held);
}

void Pager::grow_ahead(Request& request, int tokens) {
  const int end = std::min(request.length() + tokens, request.max_length - 1);
  const bool has_spare = store_.pool().num_available() > num_admitted_ * num_groups();
  if (end > request.cache.covered && has_spare) add_pages(request, end);
}

int Pager::draft_room(const Request& request) const {
  int end = std::min(request.cache.covered, request.max_length - 1);
  if (state_parts_ > 0 && shares(request)) {
    // A state is saved only where the host is sure of the length, which takes two steps without
    // drafts. So drafts pause about this often.
    constexpr int tokens_between_saves = 256;
    end = std::min(end, round_up(request.length(), round_up(tokens_between_saves, page_size_)) - 2);
  }
  return std::max(end - request.length(), 0);
}

bool Pager::add_pages(Request& request, int tokens) {
  Holdings& held = request.cache;
  held.covered = std::numeric_limits<int>::max();
  for (int group = 0; group < num_groups(); ++group) {
    std::vector<PageId>& pages = held.tables[group].pages;
    const int first = held.tables[group].first;
    const int end = capacity_.end_page(group, first, tokens);
    while (std::ssize(pages) < end) {
      const PageId neighbour = std::ssize(pages) > first ? pages.back() : absent;
      const PageId page = store_.allocate_page(group, neighbour);
      if (page == absent) break;
      const FrameId frame = store_.frame_of(group, page);
      if (neighbour == absent || frame != store_.frame_of(group, neighbour)) {
        host_.await_writing(held, frame);
      }
      pages.push_back(page);
    }
    held.covered = std::min(held.covered, static_cast<int>(pages.size()) * page_size_);
  }
  // A prompt's chunk in flight will soon move the windows on, and give pages back.
  const bool can_wait = has_windows_ && request.scheduled - held.computed > 1;
  return held.covered > request.scheduled || can_wait;
}

void Pager::assign(Chunk& chunk) {
  if (chunk.tokens() == 0) return;
  if (state_parts_ > 0) pass_state_on(chunk);
  Holdings& held = chunk.request->cache;
  const int end = chunk.end + (has_drafter_ ? chunk.proposals : 0);
  chunk.first_new_page = held.seated;
  held.seated = std::max(held.seated, ceil_div(end, page_size_));
  chunk.new_pages = held.seated - chunk.first_new_page;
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
  const int index = held.entered++;
  tree_.unpin(std::exchange(held.node, tree_.pin(key_of(request, index, held.node, page_size_))));
  for (int group = 0; group < num_groups(); ++group) {
    if (const PageId twin = store_.page_at(held.node, group); twin != absent) {
      share(held, group, index, twin);
    } else {
      store_.enter_page(group, held.tables[group].pages[index], held.node);
    }
    if (!has_window(group)) host_.keep_page(held, group, held.tables[group].pages[index]);
  }
}

void Pager::share(Holdings& held, int group, int index, PageId page) {
  PageTable& table = held.tables[group];
  held.seated = std::min(held.seated, index);
  store_.hold_page(group, page);
  host_.await_reading(held, store_.frame_of(group, page));
  if (index == std::ssize(table.pages)) {
    table.pages.push_back(page);
  } else {
    store_.release_page(group, std::exchange(table.pages[index], page));
  }
}

void Pager::favour_windows(Holdings& held, int position) {
  for (int group = 0; group < num_groups(); ++group) {
    if (!has_window(group)) continue;
    const PageTable& table = held.tables[group];
    for (int index = capacity_.first_page(group, position); index < position / page_size_;
         ++index) {
      store_.favour_page(group, table.pages[index]);
      host_.keep_page(held, group, table.pages[index]);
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
  host_.release(held);
  tree_.unpin(held.node);
  held = {};
}

}  // namespace octavo::engine
