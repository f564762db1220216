#pragma once

#include <deque>
#include <span>
#include <vector>

#include "engine/frame_pool.h"
#include "engine/prefix_tree.h"
#include "model/cache_layout.h"

namespace octavo::engine {

/// Pages and states of one store, each held once for every time that it is named.
struct Holds {
  std::vector<std::vector<PageId>> pages = {};  ///< by group; may be empty
  std::vector<StateId> states = {};
};

/// Carves pages and states out of one tier's pool of frames, and keeps the prefix tree true: what
/// an evicted frame held leaves its nodes. It knows no request.
///
/// A frame is held while any page in it is, and is evicted whole.
class CacheStore {
 public:
  CacheStore(const model::CacheGroups& groups, PoolSize size, PrefixTree& tree, Tier tier);
  /// A copy that works on a copy of the tree.
  CacheStore(const CacheStore& other, PrefixTree& tree) : CacheStore(other) { tree_ = &tree; }
  CacheStore& operator=(const CacheStore&) = delete;

  const FramePool& pool() const { return pool_; }
  const PrefixTree& tree() const { return *tree_; }
  /// To pin and unpin nodes. Their data is set here.
  PrefixTree& tree() { return *tree_; }
  // What this tier has of a node, or `absent`.
  PageId page_at(NodeId node, int group) const { return tree_->page(node, tier_, group); }
  StateId state_at(NodeId node) const { return tree_->state(node, tier_); }

  FrameId frame_of(int group, PageId page) const { return page / groups_[group].pages_per_frame; }
  NodeId node_of(int group, PageId page) const { return groups_[group].pages[page].node; }
  /// Holds a free page in the frame of the held page `neighbour`, if that is given and has one, or
  /// else the first page of another frame. So a request's pages fill frames together, and empty
  /// them together. Returns `absent` if no frame is available.
  PageId allocate_page(int group, PageId neighbour);
  void hold_page(int group, PageId page);
  void release_page(int group, PageId page);
  /// Makes a held page that of `node`, which has none in this group.
  void enter_page(int group, PageId page, NodeId node);
  /// Makes a held and entered page of a window group as well worth keeping as a full group's.
  void favour_page(int group, PageId page) { pool_.keep(frame_of(group, page), Worth::high); }

  int num_saved_states() const { return num_saved_states_; }
  /// One for each part. They stay valid while the state is held or saved.
  std::span<const FrameId> frames_of(StateId state) const { return states_[state].frames; }
  /// Enough frames must be available.
  StateId allocate_state();
  void hold_state(StateId state);
  /// Does nothing if `state` is absent.
  void release_state(StateId state);
  /// Makes a held state that of `node`, which has none. It must not be written again.
  void save_state(StateId state, NodeId node, bool is_provisional);
  /// Makes a saved state last until it is evicted.
  void confirm_state(StateId state) { states_[state].is_provisional = false; }
  /// Takes a saved state out of the tree, unless it is confirmed.
  void withdraw_state(StateId state);

  /// Releases all of them. States will be evicted first, then the later groups, and in a group the
  /// later pages.
  void release(Holds& holds);

 private:
  struct Page {
    int holders = 0;
    NodeId node = absent;
  };

  struct Group {
    int pages_per_frame;
    Worth worth;                   ///< of an entered page, until it is favoured
    std::vector<Page> pages = {};  ///< by id, up to the last frame that the group has used
  };

  struct State {
    std::vector<FrameId> frames = {};
    int holders = 0;
    NodeId node = absent;
    bool is_provisional = false;
  };

  /// What a held or cached frame is used for.
  struct Tenant {
    int group = absent;
    StateId state = absent;
  };

  CacheStore(const CacheStore&) = default;

  FrameId allocate_frame(Tenant tenant);
  /// Takes a state out of the tree. Its frames are free once nobody holds it.
  void forget_state(StateId state);
  void retire_state(StateId state);

  FramePool pool_;
  PrefixTree* tree_;
  Tier tier_;
  std::vector<Tenant> tenants_;  ///< by frame
  std::vector<Group> groups_;
  int state_parts_;
  std::deque<State> states_;
  std::vector<StateId> unused_states_;
  int num_saved_states_ = 0;
};

}  // namespace octavo::engine
