#pragma once

#include <array>
#include <cstddef>
#include <memory>

#include "device/driver.h"

namespace octavo::device {

/// A device buffer at a fixed address that the host refills without waiting for the device.
///
/// The host writes into pinned memory, which the device reads only when the stream gets there. So
/// the pinned buffers take turns, and the host waits only when it is `depth` uploads ahead.
class StagedBuffer {
 public:
  static constexpr int depth = 4;

  StagedBuffer(std::shared_ptr<const Driver> driver, std::size_t bytes);

  std::size_t size() const { return size_; }
  std::byte* device_data() const { return static_cast<std::byte*>(device_.get()); }

  /// `size()` bytes of host memory to fill before `upload`.
  std::byte* stage();
  /// Queues the copy of the first `bytes` of what was staged.
  void upload(std::size_t bytes, Stream stream);

 private:
  struct Turn {
    Allocation pinned;
    std::unique_ptr<Event> copied;
  };

  std::shared_ptr<const Driver> driver_;
  std::size_t size_;
  Allocation device_;
  std::array<Turn, depth> turns_;
  int next_ = 0;
};

/// A `StagedBuffer` for uploads that have no useful bound. Its address changes when it grows.
class GrowingBuffer {
 public:
  explicit GrowingBuffer(std::shared_ptr<const Driver> driver);

  std::size_t size() const { return buffer_->size(); }
  /// To grow, it waits for the stream, whose work may be reading the old buffer.
  StagedBuffer& reserve(std::size_t bytes, Stream stream);

 private:
  std::shared_ptr<const Driver> driver_;
  std::unique_ptr<StagedBuffer> buffer_;
};

}  // namespace octavo::device
