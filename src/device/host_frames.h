#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "device/driver.h"
#include "device/packer.h"
#include "device/transfer.h"

namespace octavo::device {

/// A pool of frames in pinned host memory, and the copies between it and a device's pool.
///
/// On the device a frame is spread over planes, in shares too small for the copy engine. So copies
/// pass through a staging buffer there, and on the host every part of a frame is contiguous.
class HostFrames {
 public:
  HostFrames(std::shared_ptr<const Driver> driver, int frames, std::size_t frame_bytes);
  HostFrames(const HostFrames&) = delete;
  HostFrames& operator=(const HostFrames&) = delete;
  /// Waits for the copies.
  ~HostFrames();

  int size() const { return frames_; }
  std::size_t bytes() const { return frames_ * frame_bytes_; }
  /// Of the device's memory.
  std::size_t staging_bytes() const { return staging_bytes_; }

  /// Names the device's pool, which must outlive this. It comes before any `queue`.
  void attach(const std::vector<Plane>& planes);
  /// Queues a batch, which starts after the earlier ones and after all that is on `stream` now.
  /// Its transfers take effect in order, but no two of its loads may have the same target.
  void queue(std::span<const Transfer> batch, Stream stream);
  /// How many batches have finished.
  std::int64_t count_finished();

 private:
  /// These all have one direction.
  void queue_run(std::vector<Transfer> run);
  /// These also fit the staging buffer together.
  void queue_piece(std::span<const Transfer> piece);
  /// Between the staging buffer and the host, in as few copies as their places there allow.
  void cross(std::span<const Transfer> piece);
  std::size_t bytes_of(const Transfer& transfer) const { return frame_bytes_ / transfer.per_frame; }
  std::byte* staging() const { return static_cast<std::byte*>(staging_.get()); }

  std::shared_ptr<const Driver> driver_;
  int frames_;
  std::size_t frame_bytes_;
  std::size_t staging_bytes_;
  Allocation memory_;
  Allocation staging_;
  std::unique_ptr<Packer> packer_;
  std::deque<std::unique_ptr<Event>> unfinished_;  ///< the end of each batch, oldest first
  std::int64_t finished_ = 0;
};

}  // namespace octavo::device
