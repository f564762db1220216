#pragma once

// How many stages the `mma.sync` kernel's rings get, from the shared memory of a multiprocessor,
// and how fast its tiles then are. Plain arithmetic, so the host can test it.

#include <algorithm>
#include <cstddef>

#include "attention/costs.h"

namespace octavo::attention::cuda::sm80 {

/// The least shared memory of any multiprocessor: those of sm_86, sm_89 and sm_120.
constexpr std::size_t small_multiprocessor_bytes = 100 << 10;
constexpr std::size_t a100_multiprocessor_bytes = 164 << 10;
/// What the driver takes of it for each block.
constexpr std::size_t reserved_bytes = 1 << 10;

/// The shared memory of one kind of tile. Its ring comes last, so a launch can leave stages off.
struct Footprint {
  std::size_t ring_offset = 0;
  std::size_t stage_bytes = 0;
  int most_stages = 0;
  std::size_t overlay_bytes = 0;  ///< of what takes the ring's place after the last step

  constexpr std::size_t bytes(int stages) const {
    return ring_offset + std::max(stages * stage_bytes, overlay_bytes);
  }

  /// Halves the stages until they fit, or one is left.
  constexpr int stages_within(std::size_t limit) const {
    int stages = most_stages;
    while (stages > 1 && bytes(stages) > limit) stages /= 2;
    return stages;
  }
};

struct Budget {
  int blocks = 0;  ///< on a multiprocessor
  int narrow_stages = 0;
  int wide_stages = 0;
  std::size_t shared_bytes = 0;  ///< of a block
};

/// Two blocks with short rings come before one with long rings: eight warps hide each other's
/// waits.
constexpr Budget choose_budget(const Footprint& narrow, const Footprint& wide,
                               std::size_t multiprocessor_bytes) {
  const std::size_t least = std::max(narrow.bytes(1), wide.bytes(1));
  const int blocks = 2 * (least + reserved_bytes) <= multiprocessor_bytes ? 2 : 1;
  const std::size_t limit = multiprocessor_bytes / blocks - reserved_bytes;
  const int narrow_stages = narrow.stages_within(limit);
  const int wide_stages = wide.stages_within(limit);
  return {.blocks = blocks,
          .narrow_stages = narrow_stages,
          .wide_stages = wide_stages,
          .shared_bytes = std::max(narrow.bytes(narrow_stages), wide.bytes(wide_stages))};
}

/// A block reads no more than its rings hold in one trip to memory.
constexpr Speed narrow_speed(std::size_t ring_bytes) {
  Speed speed = h100.mma_narrow;
  speed.rate = std::min(speed.rate, static_cast<float>(ring_bytes) / h100.memory_latency);
  return speed;
}

/// Q Kᵀ, which is half of a wide tile's operations, is computed again for each slice of V.
constexpr Speed wide_speed(int slices) {
  Speed speed = h100.mma_wide;
  speed.rate *= 2 / static_cast<float>(1 + slices);
  return speed;
}

}  // namespace octavo::attention::cuda::sm80
