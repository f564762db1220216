#include "engine/page_pool.h"

#include "core/check.h"

namespace octavo::engine {

PageId PagePool::allocate() {
  require<Error>(num_available() > 0, "page_pool: all ", num_pages_, " pages are held");
  if (num_free() == 0 || (freed_.empty() && num_cached_ > spare_)) {
    const PageId evicted = oldest_;
    hold(evicted);
    pages_[evicted].kept = false;
    return evicted;
  }
  if (freed_.empty()) {
    freed_.push_back(static_cast<PageId>(pages_.size()));
    pages_.emplace_back();
  }
  const PageId page = freed_.back();
  freed_.pop_back();
  pages_[page].holders = 1;
  ++num_held_;
  return page;
}

void PagePool::hold(PageId page) {
  Page& record = pages_[page];
  if (record.holders++ > 0) return;
  (record.older == none ? oldest_ : pages_[record.older].newer) = record.newer;
  (record.newer == none ? newest_ : pages_[record.newer].older) = record.older;
  --num_cached_;
  ++num_held_;
}

void PagePool::release(PageId page) {
  Page& record = pages_[page];
  if (--record.holders > 0) return;
  --num_held_;
  if (!record.kept) {
    freed_.push_back(page);
    return;
  }
  record.older = newest_;
  record.newer = none;
  (newest_ == none ? oldest_ : pages_[newest_].newer) = page;
  newest_ = page;
  ++num_cached_;
}

}  // namespace octavo::engine
