#include "engine/hit.h"

#include <algorithm>

#include "core/integer.h"

namespace octavo::engine {
namespace {

/// Follows a path down the tree, and notes how far the tiers up to `farthest` let every group
/// resume.
class Reach {
 public:
  Reach(const PrefixTree& tree, const Capacity& capacity, Tier farthest, int start)
      : tree_(tree),
        capacity_(capacity),
        farthest_(farthest),
        last_gone_(capacity.groups().paged.size(), -1),
        resumable_(start) {}

  /// In pages.
  int resumable() const { return resumable_; }

  void visit(NodeId node, int index) {
    const model::CacheGroups& groups = capacity_.groups();
    bool can_resume = groups.state_parts == 0 || tree_.state(node, Tier::device) != absent ||
                      tree_.state(node, farthest_) != absent;
    for (int group = 0; group < std::ssize(last_gone_); ++group) {
      if (tree_.page(node, Tier::device, group) == absent &&
          tree_.page(node, farthest_, group) == absent) {
        last_gone_[group] = index;
      }
      can_resume &= last_gone_[group] < capacity_.first_page(group, (index + 1) * groups.page_size);
    }
    if (can_resume) resumable_ = index + 1;
  }

 private:
  const PrefixTree& tree_;
  const Capacity& capacity_;
  Tier farthest_;
  std::vector<int> last_gone_;  ///< [groups]: the index of the last page that no tier has
  int resumable_;
};

}  // namespace

PageKey key_of(const Request& request, int index, NodeId parent, int page_size) {
  // The first page's salt reaches the others through their parents.
  return {.parent = parent,
          .tokens = std::span(request.tokens).subspan(index * page_size, page_size),
          .salt = index == 0 ? request.cache_salt : std::string_view()};
}

Hit find_hit(Request& request, const PrefixTree& tree, const Capacity& capacity, Tier farthest) {
  const int page_size = capacity.groups().page_size;
  const int start = request.cache.entered;
  Reach near(tree, capacity, Tier::device, start);
  Reach far(tree, capacity, farthest, start);
  Hit hit;
  int index = start;
  for (NodeId node = request.cache.node; index < request.first_needed() / page_size; ++index) {
    node = tree.find(key_of(request, index, node, page_size));
    if (node == absent) break;
    hit.nodes.push_back(node);
    near.visit(node, index);
    far.visit(node, index);
  }
  request.cache.landmarks.note_parting(index * page_size, far.resumable() * page_size);
  hit.nodes.resize(far.resumable() - start);
  hit.on_device = near.resumable() - start;
  return hit;
}

Demand demand_of(const Request& request, const Hit& hit, const CacheStore& store,
                 const Capacity& capacity) {
  const model::CacheGroups& groups = capacity.groups();
  Demand demand{.fresh = groups.state_parts};
  if (hit.pages() > 0) {
    if (const StateId state = store.state_at(hit.nodes.back()); state == absent) {
      demand.fresh += groups.state_parts;
    } else {
      demand.shared.assign(store.frames_of(state).begin(), store.frames_of(state).end());
    }
  }
  for (int group = 0; group < std::ssize(groups.paged); ++group) {
    int loaded = 0;
    for (const NodeId node : hit.needed_by(group, capacity)) {
      if (const PageId page = store.page_at(node, group); page == absent) {
        ++loaded;
      } else {
        demand.shared.push_back(store.frame_of(group, page));
      }
    }
    const int first = capacity.first_page(group, hit.pages() * groups.page_size);
    const int own = capacity.end_page(group, first, request.length()) - hit.pages();
    const int per_frame = groups.paged[group].pages_per_frame;
    demand.fresh += ceil_div(loaded, per_frame) + ceil_div(own, per_frame);
  }
  std::ranges::sort(demand.shared);
  demand.shared.erase(std::unique(demand.shared.begin(), demand.shared.end()), demand.shared.end());
  return demand;
}

}  // namespace octavo::engine
