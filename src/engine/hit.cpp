#include "engine/hit.h"

#include <algorithm>
#include <span>

#include "core/integer.h"

namespace octavo::engine {

PageKey key_of(const Request& request, int index, NodeId parent, int page_size) {
  // The first page's salt reaches the others through their parents.
  return {.parent = parent,
          .tokens = std::span(request.tokens).subspan(index * page_size, page_size),
          .salt = index == 0 ? request.cache_salt : std::string_view()};
}

Hit find_hit(Request& request, const PrefixTree& tree, const Capacity& capacity) {
  const model::CacheGroups& groups = capacity.groups();
  const int page_size = groups.page_size;
  const int start = request.cache.entered;
  Hit hit;
  std::vector<int> last_gone(groups.paged.size(), -1);
  int resumable = start;
  int index = start;
  for (NodeId node = request.cache.node; index < request.first_needed() / page_size; ++index) {
    node = tree.find(key_of(request, index, node, page_size));
    if (node == absent) break;
    hit.nodes.push_back(node);
    bool can_resume = groups.state_parts == 0 || tree.state(node) != absent;
    for (int group = 0; group < std::ssize(last_gone); ++group) {
      if (tree.page(node, group) == absent) last_gone[group] = index;
      can_resume &= last_gone[group] < capacity.first_page(group, (index + 1) * page_size);
    }
    if (can_resume) resumable = index + 1;
  }
  request.cache.landmarks.note_parting(index * page_size, resumable * page_size);
  hit.nodes.resize(resumable - start);
  return hit;
}

Demand demand_of(const Request& request, const Hit& hit, const CacheStore& store,
                 const Capacity& capacity) {
  const model::CacheGroups& groups = capacity.groups();
  Demand demand{.fresh = groups.state_parts};
  if (groups.state_parts > 0 && hit.pages() > 0) {
    const std::span frames = store.frames_of(store.tree().state(hit.nodes.back()));
    demand.shared.assign(frames.begin(), frames.end());
  }
  for (int group = 0; group < std::ssize(groups.paged); ++group) {
    const int first = capacity.first_page(group, hit.pages() * groups.page_size);
    for (const NodeId node : std::span(hit.nodes).subspan(first)) {
      demand.shared.push_back(store.frame_of(group, store.tree().page(node, group)));
    }
    demand.fresh += ceil_div(capacity.end_page(group, first, request.length()) - hit.pages(),
                             groups.paged[group].pages_per_frame);
  }
  std::ranges::sort(demand.shared);
  demand.shared.erase(std::unique(demand.shared.begin(), demand.shared.end()), demand.shared.end());
  return demand;
}

}  // namespace octavo::engine
