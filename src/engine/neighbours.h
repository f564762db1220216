#pragma once

// The order of a step's tokens. Decodes that share a prefix lie side by side, so that attention can
// read it once for them all.

#include <vector>

#include "engine/step.h"
#include "model/cache_layout.h"

namespace octavo::engine {

struct Neighbour {
  int chunk = 0;         ///< among the step's
  int common_pages = 0;  ///< with the one before it, in the group that keeps every token
};

/// Has an entry for each chunk. The decodes come first.
std::vector<Neighbour> line_up(const Step& step, const model::CacheGroups& groups);

}  // namespace octavo::engine
