#pragma once

#include <cstdint>
#include <vector>

#include "device/transfer.h"
#include "engine/cache_store.h"
#include "engine/capacity.h"
#include "engine/hit.h"
#include "engine/holdings.h"

namespace octavo::engine {

/// The second copy, in host memory, of what the prefix tree has on the device. It decides which
/// transfers there are, and makes none itself. With no frames, it does nothing.
///
/// Transfers go out in numbered batches, which run in order, each after the steps launched before
/// it. So the tree can name a copy as soon as it is asked for, and a transfer holds no frame. The
/// one rule is that a request does not run while a transfer is using a frame that it will write, or
/// filling one that it will read.
class HostTier {
 public:
  HostTier(const model::CacheGroups& groups, int frames, CacheStore& device);

  const CacheStore& store() const { return host_; }
  /// The transfers so far.
  std::int64_t num_stores() const { return num_stores_; }
  std::int64_t num_loads() const { return num_loads_; }
  /// The times that a request has had to wait for one.
  std::int64_t num_waits() const { return num_waits_; }

  /// Has a request hold the host's copy of an entered page, which is made if there is none. Nothing
  /// happens if there is no room for it.
  void keep_page(Holdings& held, int group, PageId page);
  /// The same for the state that the device has at `node`.
  void keep_state(Holdings& held, NodeId node);
  void release(Holdings& held) { host_.release(held.on_host); }

  /// Brings to the device what it lacks of a hit. Its frames must have room for the hit's demand.
  /// Returns all the hit's pages and its state there, held.
  Holds load(const Hit& hit, const Capacity& capacity);

  // For a request that has just taken one of the device's frames.
  void await_reading(Holdings& held, FrameId frame) { await(held, traffic_of(frame).load); }
  void await_writing(Holdings& held, FrameId frame) { await(held, traffic_of(frame).any); }
  bool is_ready(const Holdings& held) const { return held.awaited_batch <= finished_; }

  /// The transfers since the last call. Unless there are none, they are the next batch.
  std::vector<device::Transfer> take_batch();
  void note_finished(std::int64_t batches) { finished_ = batches; }

 private:
  using Direction = device::Transfer::Direction;

  /// The last batches that had one of the device's frames in them. They count from 1.
  struct Traffic {
    std::int64_t any = 0;
    std::int64_t load = 0;
  };

  Traffic traffic_of(FrameId frame) const;
  void await(Holdings& held, std::int64_t batch);
  void transfer(const device::Transfer& transfer);
  void transfer_page(Direction direction, int group, PageId on_device, PageId on_host);
  void transfer_state(Direction direction, StateId on_device, StateId on_host);

  model::CacheGroups groups_;
  CacheStore& device_;
  CacheStore host_;
  std::vector<Traffic> traffic_;  ///< by frame, up to the last that has had any
  std::vector<device::Transfer> batch_;
  std::int64_t taken_ = 0;
  std::int64_t finished_ = 0;
  std::int64_t num_stores_ = 0;
  std::int64_t num_loads_ = 0;
  std::int64_t num_waits_ = 0;
};

}  // namespace octavo::engine
