#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "octavo/tensor.h"

namespace octavo::device {

/// One of the arrays [frames, `bytes`] across which each frame of a pool is spread.
struct Plane {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
};

/// Part `index` of a pool whose frames are cut into `per_frame` equal parts, and its place in a
/// staging buffer. There it is contiguous: its share of each plane in turn.
struct Parcel {
  std::int32_t index = 0;
  std::int32_t per_frame = 1;
  std::size_t offset = 0;
};

/// Gathers parcels from a pool into a staging buffer on the same device, and scatters them back, on
/// a stream of its own.
class Packer {
 public:
  static constexpr int max_parcels = 128;  ///< in one call

  virtual ~Packer() = default;

  virtual Stream stream() const = 0;
  /// Its later work waits for all that is queued on `other` now.
  virtual void wait_for(Stream other) = 0;
  virtual void gather(std::span<const Parcel> parcels, std::byte* staging) = 0;
  virtual void scatter(std::span<const Parcel> parcels, std::byte* staging) = 0;
};

std::unique_ptr<Packer> make_cpu_packer(std::vector<Plane> planes);
std::unique_ptr<Packer> make_cuda_packer(int index, const std::vector<Plane>& planes);

}  // namespace octavo::device
