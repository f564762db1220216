#pragma once

// What the prefix tree has for a request, and how many frames the request needs beside that.

#include <vector>

#include "engine/cache_store.h"
#include "engine/capacity.h"
#include "engine/request.h"

namespace octavo::engine {

/// The nodes that continue a request's entered pages, up to the last that every group can resume.
/// They are not pinned, so a hit lasts only until the cache next changes.
struct Hit {
  std::vector<NodeId> nodes = {};

  int pages() const { return static_cast<int>(nodes.size()); }
};

/// The frames that a request holds once it has started from a hit.
struct Demand {
  std::vector<FrameId> shared = {};  ///< those that have the hit's data, each named once
  int fresh = 0;                     ///< it takes at most this many more
};

/// Of the request's page `index`, which follows the node `parent`.
PageKey key_of(const Request& request, int index, NodeId parent, int page_size);

/// It also notes where the request parts from what is cached.
Hit find_hit(Request& request, const PrefixTree& tree, const Capacity& capacity);

/// For a request that holds nothing.
Demand demand_of(const Request& request, const Hit& hit, const CacheStore& store,
                 const Capacity& capacity);

}  // namespace octavo::engine
