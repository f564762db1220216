#include "engine/prefix_cache.h"

#include <algorithm>

#include "core/random.h"

namespace octavo::engine {

std::uint64_t hash_page(const PageKey& key) {
  std::uint64_t hash = random_bits(std::hash<std::string_view>{}(key.salt), key.parent);
  for (const std::int32_t token : key.tokens) hash = random_bits(hash, token);
  return hash;
}

std::optional<PageId> PrefixCache::find(const PageKey& key) const {
  for (auto [candidate, end] = by_hash_.equal_range(hash_(key)); candidate != end; ++candidate) {
    const Entry& entry = by_page_[candidate->second];
    if (entry.parent == key.parent && entry.salt == key.salt &&
        std::ranges::equal(entry.tokens, key.tokens)) {
      return candidate->second;
    }
  }
  return std::nullopt;
}

void PrefixCache::insert(const PageKey& key, PageId page) {
  if (page >= std::ssize(by_page_)) by_page_.resize(page + 1);
  Entry& entry = by_page_[page];
  entry.hash = hash_(key);
  entry.parent = key.parent;
  entry.tokens.assign(key.tokens.begin(), key.tokens.end());
  entry.salt = key.salt;
  by_hash_.emplace(entry.hash, page);
}

void PrefixCache::forget(PageId page) {
  if (page >= std::ssize(by_page_) || by_page_[page].tokens.empty()) return;
  const auto [first, end] = by_hash_.equal_range(by_page_[page].hash);
  by_hash_.erase(std::find_if(first, end, [&](const auto& item) { return item.second == page; }));
  by_page_[page].tokens.clear();
}

}  // namespace octavo::engine
