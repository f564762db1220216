#pragma once

// Which keys and channels a lane holds. Plain arithmetic, so the host can test it.

#include <algorithm>
#include <cstdint>

#include "device/cuda/tile_layout.h"

namespace octavo::attention::cuda {

using namespace device::cuda;

/// Of a lane's 32 columns, `Run` neighbours in every eight, those less than `end` past its first.
template <int Run>
OCTAVO_HOST_DEVICE constexpr std::uint32_t columns_before(int end) {
  const int count = std::clamp((end >> 3) * Run + std::min(end & 7, Run), 0, 32);
  return static_cast<std::uint32_t>((std::uint64_t{1} << count) - 1);
}

/// A product takes a fragment's 16 channels as two halves of eight. This is the channel behind
/// `index` in `half` of a fragment of V: widening FP8 parts even channels from odd ones.
OCTAVO_HOST_DEVICE constexpr int value_channel(bool fp8, int half, int index) {
  return fp8 ? 2 * index + half : 8 * half + index;
}

/// Where a large head is cut into `Slices` runs of channels, that many neighbouring warps form a
/// crew: they take the same rows and keys, and a slice each.
template <int Slices>
struct WarpPlace {
  int crew;
  int slice;

  OCTAVO_HOST_DEVICE constexpr explicit WarpPlace(int warp)
      : crew(warp / Slices), slice(warp % Slices) {}
};

/// A lane delivers four consecutive channels of every 16, from this one on. Over an FP8 cache it
/// holds them already. Otherwise it holds two pairs, and trades one with its neighbour.
OCTAVO_HOST_DEVICE constexpr int first_delivered_channel(bool fp8, int lane) {
  return fp8 ? lane % 4 * 4 : lane % 2 * 8 + lane % 4 / 2 * 4;
}

}  // namespace octavo::attention::cuda
