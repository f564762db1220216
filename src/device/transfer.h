#pragma once

#include <cstdint>

namespace octavo::device {

/// A copy between a device's pool of frames and the host's. Both are seen as arrays of parts, with
/// `per_frame` equal parts in each frame.
struct Transfer {
  enum class Direction : std::uint8_t { store, load };  ///< to the host, and from it

  Direction direction = Direction::store;
  std::int32_t per_frame = 1;
  std::int32_t on_device = 0;
  std::int32_t on_host = 0;
};

}  // namespace octavo::device
