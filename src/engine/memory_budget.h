#pragma once

#include <cstddef>
#include <vector>

#include "device/driver.h"
#include "engine/config.h"

namespace octavo::engine {

/// Shares a device's memory among the weights, the activations and the cache. Where something does
/// not fit, it throws an `OutOfMemory` that names the way out.
class MemoryBudget {
 public:
  /// `memory` is the device's before anything is loaded. Ranks that share it get equal parts.
  MemoryBudget(EngineConfig config, device::MemoryInfo memory);

  void check_weights(std::size_t bytes) const;
  /// The size of the page pool, when `used` bytes are spent on everything else.
  int count_pages(const std::vector<model::CacheNeed>& needs, std::size_t used) const;

 private:
  EngineConfig config_;
  std::size_t usable_;   ///< what the device could give
  std::size_t allowed_;  ///< of that, what gpu_memory_utilization allows
};

/// How to use a pool of `pages` that takes `bytes`. One that was sized from the host's memory keeps
/// few spare pages, or the prefix cache would in time make all of it resident.
PoolSize pool_size(const EngineConfig& config, int pages, std::size_t bytes);

}  // namespace octavo::engine
