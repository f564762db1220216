// The pager's part for requests that wait: whether one fits, and what it starts with.

#include <algorithm>
#include <vector>

#include "engine/pager.h"

namespace octavo::engine {

Hit Pager::look_up(Request& request) const {
  request.cache.landmarks = Landmarks(request.prompt_length, page_size_);
  return shares(request) ? find_hit(request, tree_, capacity_, Tier::host) : Hit{};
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
  request.cache.from_host = (hit.pages() - hit.on_device) * page_size_;
  Holds loaded = request.cache.from_host > 0 ? host_.load(hit, capacity_) : Holds{};
  resume(request, hit);
  store_.release(loaded);
  if (state_parts_ > 0) take_new_state(request.cache);
  add_pages(request, request.length());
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

}  // namespace octavo::engine
