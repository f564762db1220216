#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "device/communicator.h"
#include "device/driver.h"
#include "device/host_frames.h"
#include "engine/config.h"
#include "engine/frame_pool.h"

namespace octavo::engine {

/// Shares a device's memory among the weights, the activations and the cache. Where something does
/// not fit, it throws an `OutOfMemory` that names the way out.
class MemoryBudget {
 public:
  /// `memory` is the device's before anything is loaded. Ranks that share it get equal parts.
  MemoryBudget(EngineConfig config, device::MemoryInfo memory);

  void check_weights(std::size_t bytes) const;
  /// The size of the pool, when `used` bytes are spent on everything else.
  int count_frames(const std::vector<model::CacheNeed>& needs, std::size_t used) const;

 private:
  EngineConfig config_;
  std::size_t usable_;   ///< what the device could give
  std::size_t allowed_;  ///< of that, what gpu_memory_utilization allows
};

/// One rank's share of the host tier, or null if there is none. All ranks call it together. Throws
/// an `OutOfMemory` if the host cannot pin that much.
std::unique_ptr<device::HostFrames> pin_host_frames(const EngineConfig& config,
                                                    const model::CacheLayout& layout,
                                                    std::shared_ptr<const device::Driver> driver,
                                                    device::Communicator& communicator);

/// The frames that `config.num_pages`, which must be set, asks for: so many pages in every group,
/// and a state for each request that could run with them.
std::int64_t frames_of_override(const EngineConfig& config, const model::CacheGroups& groups);

/// How to use a pool of `frames` that takes `bytes`. One that was sized from the host's memory
/// keeps few spare frames, or the prefix cache would in time make all of it resident.
PoolSize pool_size(const EngineConfig& config, int frames, std::size_t bytes, int state_parts);

}  // namespace octavo::engine
