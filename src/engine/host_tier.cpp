#include "engine/host_tier.h"

#include <algorithm>
#include <span>
#include <utility>

namespace octavo::engine {

HostTier::HostTier(const model::CacheGroups& groups, int frames, CacheStore& device)
    : groups_(groups),
      device_(device),
      host_(groups, {.frames = frames}, device.tree(), Tier::host) {}

void HostTier::keep_page(Holdings& held, int group, PageId page) {
  if (host_.pool().size() == 0) return;
  held.on_host.pages.resize(groups_.paged.size());
  std::vector<PageId>& copies = held.on_host.pages[group];
  const NodeId node = device_.node_of(group, page);
  PageId copy = host_.page_at(node, group);
  if (copy != absent) {
    host_.hold_page(group, copy);
  } else {
    copy = host_.allocate_page(group, copies.empty() ? absent : copies.back());
    if (copy == absent) return;
    host_.enter_page(group, copy, node);
    host_.favour_page(group, copy);
    transfer_page(Direction::store, group, page, copy);
  }
  copies.push_back(copy);
}

void HostTier::keep_state(Holdings& held, NodeId node) {
  StateId copy = host_.state_at(node);
  if (copy != absent) {
    host_.hold_state(copy);
  } else {
    if (host_.pool().num_available() < groups_.state_parts) return;
    copy = host_.allocate_state();
    host_.save_state(copy, node, /*is_provisional=*/false);
    transfer_state(Direction::store, device_.state_at(node), copy);
  }
  held.on_host.states.push_back(copy);
}

Holds HostTier::load(const Hit& hit, const Capacity& capacity) {
  const auto num_groups = static_cast<int>(groups_.paged.size());
  const NodeId last = hit.nodes.back();
  Holds holds{.pages = std::vector<std::vector<PageId>>(num_groups)};
  // What is there is held first, so that making room for the rest cannot evict it.
  std::vector<std::vector<NodeId>> missing(num_groups);
  for (int group = 0; group < num_groups; ++group) {
    for (const NodeId node : hit.needed_by(group, capacity)) {
      if (const PageId page = device_.page_at(node, group); page == absent) {
        missing[group].push_back(node);
      } else {
        device_.hold_page(group, holds.pages[group].emplace_back(page));
      }
    }
  }
  if (const StateId state = device_.state_at(last); state != absent) {
    device_.hold_state(holds.states.emplace_back(state));
  } else if (groups_.state_parts > 0) {
    const StateId loaded = holds.states.emplace_back(device_.allocate_state());
    device_.save_state(loaded, last, /*is_provisional=*/false);
    transfer_state(Direction::load, loaded, host_.state_at(last));
  }
  for (int group = 0; group < num_groups; ++group) {
    PageId page = absent;
    for (const NodeId node : missing[group]) {
      page = holds.pages[group].emplace_back(device_.allocate_page(group, page));
      device_.enter_page(group, page, node);
      transfer_page(Direction::load, group, page, host_.page_at(node, group));
    }
  }
  return holds;
}

HostTier::Traffic HostTier::traffic_of(FrameId frame) const {
  return frame < std::ssize(traffic_) ? traffic_[frame] : Traffic{};
}

void HostTier::await(Holdings& held, std::int64_t batch) {
  if (is_ready(held) && batch > finished_) ++num_waits_;
  held.awaited_batch = std::max(held.awaited_batch, batch);
}

std::vector<device::Transfer> HostTier::take_batch() {
  if (!batch_.empty()) ++taken_;
  return std::exchange(batch_, {});
}

void HostTier::transfer(const device::Transfer& transfer) {
  const bool is_load = transfer.direction == Direction::load;
  const FrameId frame = transfer.on_device / transfer.per_frame;
  if (frame >= std::ssize(traffic_)) traffic_.resize(frame + 1);
  traffic_[frame].any = taken_ + 1;
  if (is_load) traffic_[frame].load = taken_ + 1;
  ++(is_load ? num_loads_ : num_stores_);
  batch_.push_back(transfer);
}

void HostTier::transfer_page(Direction direction, int group, PageId on_device, PageId on_host) {
  transfer({.direction = direction,
            .per_frame = groups_.paged[group].pages_per_frame,
            .on_device = on_device,
            .on_host = on_host});
}

void HostTier::transfer_state(Direction direction, StateId on_device, StateId on_host) {
  for (int part = 0; part < groups_.state_parts; ++part) {
    transfer({.direction = direction,
              .on_device = device_.frames_of(on_device)[part],
              .on_host = host_.frames_of(on_host)[part]});
  }
}

}  // namespace octavo::engine
