#include "engine/cache_store.h"

#include <utility>

namespace octavo::engine {

CacheStore::CacheStore(const model::CacheGroups& groups, PoolSize size, PrefixTree& tree, Tier tier)
    : pool_(size), tree_(&tree), tier_(tier), state_parts_(groups.state_parts) {
  for (const model::PageGroup& group : groups.paged) {
    // Every later hit needs a full group's page. Only those that end near it need a window's.
    groups_.push_back({.pages_per_frame = group.pages_per_frame,
                       .worth = group.window == 0 ? Worth::high : Worth::low});
  }
}

FrameId CacheStore::allocate_frame(Tenant tenant) {
  const FrameId frame = pool_.allocate();
  if (frame == std::ssize(tenants_)) tenants_.emplace_back();
  const Tenant last = tenants_[frame];
  if (last.state != absent) forget_state(last.state);
  if (last.group != absent) {
    Group& group = groups_[last.group];
    const int count = group.pages_per_frame;
    for (Page& page : std::span(group.pages).subspan(frame * count, count)) {
      if (page.node == absent) continue;
      tree_->set_page(std::exchange(page.node, absent), tier_, last.group, absent);
    }
  }
  tenants_[frame] = tenant;
  return frame;
}

PageId CacheStore::allocate_page(int group, PageId neighbour) {
  std::vector<Page>& pages = groups_[group].pages;
  const int count = groups_[group].pages_per_frame;
  for (int step = 1; neighbour != absent && step < count; ++step) {
    const PageId page = neighbour / count * count + (neighbour % count + step) % count;
    if (pages[page].holders == 0 && pages[page].node == absent) {
      hold_page(group, page);
      return page;
    }
  }
  if (pool_.num_available() == 0) return absent;
  const PageId page = allocate_frame({.group = group}) * count;
  if (page >= std::ssize(pages)) pages.resize(page + count);
  pages[page].holders = 1;
  return page;
}

void CacheStore::hold_page(int group, PageId page) {
  if (groups_[group].pages[page].holders++ == 0) pool_.hold(frame_of(group, page));
}

void CacheStore::release_page(int group, PageId page) {
  if (--groups_[group].pages[page].holders == 0) pool_.release(frame_of(group, page));
}

void CacheStore::enter_page(int group, PageId page, NodeId node) {
  groups_[group].pages[page].node = node;
  tree_->set_page(node, tier_, group, page);
  pool_.keep(frame_of(group, page), groups_[group].worth);
}

StateId CacheStore::allocate_state() {
  if (unused_states_.empty()) {
    unused_states_.push_back(static_cast<StateId>(states_.size()));
    states_.push_back({.frames = std::vector<FrameId>(state_parts_)});
  }
  const StateId state = unused_states_.back();
  unused_states_.pop_back();
  for (FrameId& frame : states_[state].frames) frame = allocate_frame({.state = state});
  states_[state].holders = 1;
  return state;
}

void CacheStore::hold_state(StateId state) {
  if (states_[state].holders++ > 0) return;
  for (const FrameId frame : states_[state].frames) pool_.hold(frame);
}

void CacheStore::release_state(StateId state) {
  if (state == absent || --states_[state].holders > 0) return;
  for (const FrameId frame : states_[state].frames) pool_.release(frame);
  if (states_[state].node == absent) retire_state(state);
}

void CacheStore::save_state(StateId state, NodeId node, bool is_provisional) {
  states_[state].node = node;
  states_[state].is_provisional = is_provisional;
  tree_->set_state(node, tier_, state);
  for (const FrameId frame : states_[state].frames) pool_.keep(frame, Worth::high);
  ++num_saved_states_;
}

void CacheStore::withdraw_state(StateId state) {
  if (states_[state].is_provisional) forget_state(state);
}

void CacheStore::release(Holds& holds) {
  for (const StateId state : holds.states) release_state(state);
  for (int group = static_cast<int>(holds.pages.size()) - 1; group >= 0; --group) {
    for (std::vector<PageId>& pages = holds.pages[group]; !pages.empty(); pages.pop_back()) {
      release_page(group, pages.back());
    }
  }
  holds = {};
}

void CacheStore::forget_state(StateId state) {
  tree_->set_state(std::exchange(states_[state].node, absent), tier_, absent);
  --num_saved_states_;
  for (const FrameId frame : states_[state].frames) pool_.discard(frame);
  if (states_[state].holders == 0) retire_state(state);
}

void CacheStore::retire_state(StateId state) {
  for (const FrameId frame : states_[state].frames) tenants_[frame] = {};
  unused_states_.push_back(state);
}

}  // namespace octavo::engine
