#pragma once

// What the prefix tree has for a request, and how many frames the request needs beside that.

#include <span>
#include <vector>

#include "engine/cache_store.h"
#include "engine/capacity.h"
#include "engine/request.h"

namespace octavo::engine {

/// The nodes that continue a request's entered pages, up to the last that every group can resume.
/// They are not pinned, so a hit lasts only until the cache next changes.
struct Hit {
  std::vector<NodeId> nodes = {};
  int on_device = 0;  ///< how many there would be without the host tier

  int pages() const { return static_cast<int>(nodes.size()); }
  /// The nodes whose pages a group needs. The hit must begin at the request's first page.
  std::span<const NodeId> needed_by(int group, const Capacity& capacity) const {
    return std::span(nodes).subspan(
        capacity.first_page(group, pages() * capacity.groups().page_size));
  }
};

/// The frames that a request holds once it has started from a hit.
struct Demand {
  std::vector<FrameId> shared = {};  ///< the device's that have the hit's data, each named once
  int fresh = 0;                     ///< it takes at most this many more
};

/// Of the request's page `index`, which follows the node `parent`.
PageKey key_of(const Request& request, int index, NodeId parent, int page_size);

/// It looks in the tiers up to `farthest`, and notes where the request parts from what is cached.
Hit find_hit(Request& request, const PrefixTree& tree, const Capacity& capacity, Tier farthest);

/// For a request that holds nothing.
Demand demand_of(const Request& request, const Hit& hit, const CacheStore& store,
                 const Capacity& capacity);

}  // namespace octavo::engine
