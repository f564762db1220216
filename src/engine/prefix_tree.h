#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace octavo::engine {

using NodeId = std::int32_t;
using PageId = std::int32_t;  ///< within one group
using StateId = std::int32_t;

/// In place of any of those.
constexpr std::int32_t absent = -1;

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
/// each group's page for those tokens, and the state after them; any of these may be gone.
///
/// A node keeps its id while it has data, a child or a pin, and is removed with the last of them.
class PrefixTree {
 public:
  PrefixTree(PrefixHash hash, int groups) : hash_(std::move(hash)), groups_(groups) {}

  int size() const { return static_cast<int>(by_hash_.size()); }
  NodeId find(const PageKey& key) const { return find(key, hash_(key)); }
  /// Finds or adds the node, and pins it.
  NodeId pin(const PageKey& key);
  void pin(NodeId node) { ++nodes_[node].uses; }
  /// Does nothing if `node` is absent.
  void unpin(NodeId node);

  PageId page(NodeId node, int group) const { return pages_[place_of(node, group)]; }
  StateId state(NodeId node) const { return nodes_[node].state; }
  // Each of these fills an empty place, or empties a full one with `absent`.
  void set_page(NodeId node, int group, PageId page);
  void set_state(NodeId node, StateId state);

 private:
  struct Node {
    std::uint64_t hash = 0;
    NodeId parent = absent;
    int uses = 0;  ///< its data, children and pins
    StateId state = absent;
    std::vector<std::int32_t> tokens = {};
    std::string salt = {};
  };

  NodeId find(const PageKey& key, std::uint64_t hash) const;
  std::size_t place_of(NodeId node, int group) const { return node * groups_ + group; }

  PrefixHash hash_;
  std::size_t groups_;
  std::unordered_multimap<std::uint64_t, NodeId> by_hash_;
  std::deque<Node> nodes_;
  std::vector<PageId> pages_;  ///< [nodes, groups]
  std::vector<NodeId> unused_;
};

}  // namespace octavo::engine
