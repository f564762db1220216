#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace octavo::engine {

using PageId = std::int32_t;

struct PoolSize {
  int pages = 0;
  /// While more pages than this are cached, they are evicted before one never used is touched.
  int spare = std::numeric_limits<int>::max();
};

/// Counts who holds each page of the cache. A page is *held* by one or more requests, *cached* (not
/// held, but worth keeping until its room is needed) or *free*.
///
/// Pages that were never used cost nothing: they have no record here, and no resident memory.
class PagePool {
 public:
  explicit PagePool(PoolSize size) : num_pages_(size.pages), spare_(size.spare) {}

  int num_free() const { return static_cast<int>(freed_.size() + (num_pages_ - pages_.size())); }
  int num_cached() const { return num_cached_; }
  int num_held() const { return num_held_; }
  /// How many times `allocate` can be called.
  int num_available() const { return num_free() + num_cached(); }
  bool is_held(PageId page) const { return pages_[page].holders > 0; }

  /// Holds the page freed last, else one never used, else the page that has been cached longest.
  /// The last two change places while more than `PoolSize::spare` are cached.
  PageId allocate();
  /// Adds a holder to a held or cached page.
  void hold(PageId page);
  /// Makes a held page cached, not free, once its last holder releases it.
  void keep(PageId page) { pages_[page].kept = true; }
  void release(PageId page);

 private:
  static constexpr PageId none = -1;

  struct Page {
    int holders = 0;
    bool kept = false;
    // Cached pages form a list, in the order of their release.
    PageId older = none;
    PageId newer = none;
  };

  int num_pages_;
  int spare_;
  int num_cached_ = 0;
  int num_held_ = 0;
  std::vector<Page> pages_;  ///< those used so far, by id
  std::vector<PageId> freed_;
  PageId oldest_ = none;
  PageId newest_ = none;
};

}  // namespace octavo::engine
