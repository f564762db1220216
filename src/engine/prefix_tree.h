#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace octavo::engine {

using NodeId = std::int32_t;
using PageId = std::int32_t;  ///< within one group
using StateId = std::int32_t;

/// In place of any of those.
constexpr std::int32_t absent = -1;

/// Where data is kept. Each has its own ids for pages and states.
enum class Tier : std::uint8_t { device, host };
constexpr std::size_t num_tiers = 2;

/// What determines the contents of a full page.
struct PageKey {
  NodeId parent = absent;  ///< the node before it, which stands for all earlier tokens
  std::span<const std::int32_t> tokens = {};
  std::string_view salt = {};
};

/// Only speed depends on its quality: keys are always compared in full.
using PrefixHash = std::function<std::uint64_t(const PageKey&)>;

std::uint64_t hash_page(const PageKey& key);

/// The prefixes that are cached. A node stands for one page of tokens after its parent's. It names
/// each group's page for those tokens, and the state after them, in each tier; any of these may be
/// gone.
///
/// A node keeps its id while it has data, a child or a pin, and is removed with the last of them.
class PrefixTree {
 public:
  PrefixTree(PrefixHash hash, int groups) : hash_(std::move(hash)), groups_(groups) {}

  int size() const { return static_cast<int>(nodes_.size() - unused_.size()); }
  NodeId find(const PageKey& key) const { return find(key, hash_(key)); }
  /// Finds or adds the node, and pins it.
  NodeId pin(const PageKey& key);
  void pin(NodeId node) { ++nodes_[node].uses; }
  /// Does nothing if `node` is absent.
  void unpin(NodeId node);

  PageId page(NodeId node, Tier tier, int group) const {
    return pages_[place_of(node, tier, group)];
  }
  StateId state(NodeId node, Tier tier) const { return nodes_[node].states[index_of(tier)]; }
  // Each of these fills an empty place, or empties a full one with `absent`.
  void set_page(NodeId node, Tier tier, int group, PageId page);
  void set_state(NodeId node, Tier tier, StateId state);

 private:
  /// A node's entry in the hash table, apart from the rest so that a search reads little memory.
  struct Link {
    std::uint32_t hash = 0;
    NodeId next = absent;  ///< in its bucket
  };

  struct Node {
    NodeId parent = absent;
    int uses = 0;  ///< its data, children and pins
    std::array<StateId, num_tiers> states = {absent, absent};
    std::vector<std::int32_t> tokens = {};
    std::string salt = {};
  };

  NodeId find(const PageKey& key, std::uint32_t hash) const;
  /// Adds an unused node. Every other must be in use.
  void grow();
  void link(NodeId node);
  std::size_t bucket_of(std::uint32_t hash) const { return hash & (buckets_.size() - 1); }
  static std::size_t index_of(Tier tier) { return static_cast<std::size_t>(tier); }
  std::size_t place_of(NodeId node, Tier tier, int group) const {
    return (node * num_tiers + index_of(tier)) * groups_ + group;
  }

  PrefixHash hash_;
  std::size_t groups_;
  std::vector<NodeId> buckets_ = {absent};  ///< a power of two, and no fewer than the nodes
  std::vector<Link> links_;                 ///< [nodes]
  std::deque<Node> nodes_;
  std::vector<PageId> pages_;  ///< [nodes, tiers, groups]
  std::vector<NodeId> unused_;
};

}  // namespace octavo::engine
