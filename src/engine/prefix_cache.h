#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/page_pool.h"

namespace octavo::engine {

/// What determines the contents of a full page.
struct PageKey {
  static constexpr PageId no_parent = -1;

  PageId parent = no_parent;  ///< the page before it, which stands for all earlier tokens
  std::span<const std::int32_t> tokens = {};
  std::string_view salt = {};
};

/// Only speed depends on its quality: keys are always compared in full.
using PrefixHash = std::function<std::uint64_t(const PageKey&)>;

std::uint64_t hash_page(const PageKey& key);

/// Finds the page that holds given tokens after a given prefix.
///
/// A key names its parent by id, so a page must be forgotten before its parent is. That follows if
/// whoever holds a page holds all before it, and releases them last to first.
class PrefixCache {
 public:
  explicit PrefixCache(PrefixHash hash) : hash_(std::move(hash)) {}

  std::optional<PageId> find(const PageKey& key) const;
  /// Neither `key` nor `page` may be present.
  void insert(const PageKey& key, PageId page);
  /// Does nothing if `page` is not present.
  void forget(PageId page);

 private:
  struct Entry {
    std::uint64_t hash = 0;
    PageId parent = PageKey::no_parent;
    std::vector<std::int32_t> tokens = {};  ///< empty if the page is not present
    std::string salt = {};
  };

  PrefixHash hash_;
  std::unordered_multimap<std::uint64_t, PageId> by_hash_;
  std::deque<Entry> by_page_;  ///< grows to the largest id inserted
};

}  // namespace octavo::engine
