#include "engine/prefix_tree.h"

#include <algorithm>

#include "core/random.h"

namespace octavo::engine {

std::uint64_t hash_page(const PageKey& key) {
  std::uint64_t hash = random_bits(std::hash<std::string_view>{}(key.salt), key.parent);
  for (const std::int32_t token : key.tokens) hash = random_bits(hash, token);
  return hash;
}

NodeId PrefixTree::find(const PageKey& key, std::uint64_t hash) const {
  for (auto [candidate, end] = by_hash_.equal_range(hash); candidate != end; ++candidate) {
    const Node& node = nodes_[candidate->second];
    if (node.parent == key.parent && node.salt == key.salt &&
        std::ranges::equal(node.tokens, key.tokens)) {
      return candidate->second;
    }
  }
  return absent;
}

NodeId PrefixTree::pin(const PageKey& key) {
  const std::uint64_t hash = hash_(key);
  NodeId id = find(key, hash);
  if (id == absent) {
    if (unused_.empty()) {
      unused_.push_back(static_cast<NodeId>(nodes_.size()));
      nodes_.emplace_back();
      pages_.resize(pages_.size() + groups_, absent);
    }
    id = unused_.back();
    unused_.pop_back();
    Node& node = nodes_[id];
    node.hash = hash;
    node.parent = key.parent;
    node.tokens.assign(key.tokens.begin(), key.tokens.end());
    node.salt = key.salt;
    by_hash_.emplace(hash, id);
    if (key.parent != absent) pin(key.parent);
  }
  pin(id);
  return id;
}

void PrefixTree::unpin(NodeId node) {
  for (; node != absent && --nodes_[node].uses == 0; node = nodes_[node].parent) {
    const auto [first, end] = by_hash_.equal_range(nodes_[node].hash);
    by_hash_.erase(std::find_if(first, end, [&](const auto& item) { return item.second == node; }));
    unused_.push_back(node);
  }
}

void PrefixTree::set_page(NodeId node, int group, PageId page) {
  pages_[place_of(node, group)] = page;
  page == absent ? unpin(node) : pin(node);
}

void PrefixTree::set_state(NodeId node, StateId state) {
  nodes_[node].state = state;
  state == absent ? unpin(node) : pin(node);
}

}  // namespace octavo::engine
