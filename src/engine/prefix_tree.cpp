#include "engine/prefix_tree.h"

#include <algorithm>

#include "core/random.h"

namespace octavo::engine {

std::uint64_t hash_page(const PageKey& key) {
  std::uint64_t hash = random_bits(std::hash<std::string_view>{}(key.salt), key.parent);
  for (const std::int32_t token : key.tokens) hash = random_bits(hash, token);
  return hash;
}

NodeId PrefixTree::find(const PageKey& key, std::uint32_t hash) const {
  for (NodeId id = buckets_[bucket_of(hash)]; id != absent; id = links_[id].next) {
    if (links_[id].hash != hash) continue;
    const Node& node = nodes_[id];
    if (node.parent == key.parent && node.salt == key.salt &&
        std::ranges::equal(node.tokens, key.tokens)) {
      return id;
    }
  }
  return absent;
}

void PrefixTree::link(NodeId node) {
  links_[node].next = std::exchange(buckets_[bucket_of(links_[node].hash)], node);
}

void PrefixTree::grow() {
  const auto count = static_cast<NodeId>(nodes_.size());
  if (nodes_.size() == buckets_.size()) {
    buckets_.assign(2 * buckets_.size(), absent);
    for (NodeId node = 0; node < count; ++node) link(node);
  }
  unused_.push_back(count);
  nodes_.emplace_back();
  links_.emplace_back();
  pages_.resize(pages_.size() + num_tiers * groups_, absent);
}

NodeId PrefixTree::pin(const PageKey& key) {
  const auto hash = static_cast<std::uint32_t>(hash_(key));
  NodeId id = find(key, hash);
  if (id == absent) {
    if (unused_.empty()) grow();
    id = unused_.back();
    unused_.pop_back();
    Node& node = nodes_[id];
    node.parent = key.parent;
    node.tokens.assign(key.tokens.begin(), key.tokens.end());
    node.salt = key.salt;
    links_[id].hash = hash;
    link(id);
    if (key.parent != absent) pin(key.parent);
  }
  pin(id);
  return id;
}

void PrefixTree::unpin(NodeId node) {
  for (; node != absent && --nodes_[node].uses == 0; node = nodes_[node].parent) {
    NodeId* place = &buckets_[bucket_of(links_[node].hash)];
    while (*place != node) place = &links_[*place].next;
    *place = links_[node].next;
    unused_.push_back(node);
  }
}

void PrefixTree::set_page(NodeId node, Tier tier, int group, PageId page) {
  pages_[place_of(node, tier, group)] = page;
  page == absent ? unpin(node) : pin(node);
}

void PrefixTree::set_state(NodeId node, Tier tier, StateId state) {
  nodes_[node].states[index_of(tier)] = state;
  state == absent ? unpin(node) : pin(node);
}

}  // namespace octavo::engine
