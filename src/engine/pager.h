#pragma once

#include <vector>

#include "engine/config.h"
#include "engine/page_pool.h"
#include "engine/prefix_cache.h"
#include "engine/request.h"

namespace octavo::engine {

/// Gives requests their pages, sharing those of equal prefixes.
///
/// A page may be released while a step in flight still uses it: its next user is in a later step,
/// and steps run in order.
class Pager {
 public:
  Pager(const EngineConfig& config, PoolSize size);

  const PagePool& pool() const { return pool_; }

  /// Gives a request without pages enough for all its tokens, and skips its cached prefix. Does
  /// nothing, and returns false, if they do not fit or more than `max_tokens` would be left to run.
  bool admit(Request& request, int max_tokens);
  /// Skips what others have put in the prefix cache since the request was admitted.
  void skip_cached(Request& request);
  /// Adds the pages that the request's tokens still lack, and returns false if they run out.
  bool grow(Request& request);
  /// Enters the full pages among the first `computed` tokens in the prefix cache.
  void enter(Request& request, int computed);
  void release(Request& request);

 private:
  PageKey key_of(const Request& request, int index, PageId parent) const;
  /// The cached pages that continue the request's entered ones.
  std::vector<PageId> find_cached(const Request& request) const;
  /// Exchanges the request's first page that is not entered for an equal one that is.
  void share(Request& request, PageId page);

  int page_size_;
  bool caches_prefixes_;
  PagePool pool_;
  PrefixCache prefixes_;
};

}  // namespace octavo::engine
