#pragma once

// The cache is a pool of equal *frames*, so that any frame can serve any group of layers. A frame
// holds one or more pages of one group, or one part of a request's state. In a model whose layers
// all keep the same tokens, a frame is one page.

#include <cstddef>
#include <vector>

#include "model/cache_need.h"

namespace octavo::model {

/// The layers that keep the same tokens, and so share a page table. They may differ in shape.
struct PageGroup {
  int window = 0;  ///< 0 keeps every token
  /// The group's page p lies in frame p / `pages_per_frame`.
  int pages_per_frame = 1;
};

/// All that scheduling needs to know of a cache. It is the same on every rank.
struct CacheGroups {
  int page_size = 0;
  std::vector<PageGroup> paged = {};  ///< by rising window, so the full group is first
  int state_parts = 0;                ///< the frames of one request's state
};

/// Where each layer's bytes lie in a frame.
///
/// A frame is not contiguous. The pool is cut into *planes*, each [frames, its share of a frame],
/// and a layer lies in one. There are as many as the groups' layers divide evenly among, which
/// keeps a layer's pages close together: with one group, each layer has its own plane.
struct CacheLayout {
  struct Place {
    int group = 0;  ///< index into `CacheGroups::paged`, or which part of the state
    int plane = 0;
    std::size_t offset = 0;  ///< in bytes, from the start of a page or a part in that plane
  };

  /// No request has more than `max_length` tokens, so a window as long keeps all of them.
  CacheLayout(const std::vector<CacheNeed>& needs, const std::vector<CacheFormat>& formats,
              int page_size, int max_length);

  std::size_t frame_bytes() const;

  CacheGroups groups;
  std::vector<Place> layers;
  std::vector<std::size_t> plane_bytes;  ///< each plane's share of a frame
};

}  // namespace octavo::model
