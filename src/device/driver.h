#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "octavo/tensor.h"

namespace octavo::device {

struct MemoryInfo {
  std::size_t free = 0;
  std::size_t total = 0;
};

/// Memory that is released with its last reference.
using Allocation = std::shared_ptr<void>;

/// A point in a stream that the host can wait for.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record(Stream stream) = 0;
  /// Returns once the work before the last `record` is done, or at once if there was none.
  virtual void wait() = 0;
  /// Whether `wait` would return at once.
  virtual bool has_passed() const = 0;
  /// The device time between two events that have both passed.
  virtual double seconds_since(const Event& start) const = 0;
};

/// Recorded work that can be queued again.
using Graph = std::function<void(Stream)>;

/// One device's memory and queues. On the CPU, work is done by the time the call returns.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual Device device() const = 0;
  /// For people, such as "NVIDIA H100 80GB HBM3".
  virtual std::string name() const = 0;
  /// On the CPU, a container's memory limit counts.
  virtual MemoryInfo memory() const = 0;

  /// Uninitialised, aligned to 256 bytes. CPU memory only becomes resident where it is touched.
  virtual Allocation allocate(std::size_t bytes) const = 0;
  /// Host memory that `copy` can read and write without making the host wait.
  virtual Allocation allocate_pinned(std::size_t bytes) const = 0;
  /// Either side may be host memory. A source that is not pinned may be reused on return.
  virtual void copy(void* target, const void* source, std::size_t bytes, Stream stream) const = 0;
  virtual void fill(void* target, int byte, std::size_t bytes, Stream stream) const = 0;

  /// A stream of its own, which does not wait for the default stream.
  virtual std::shared_ptr<const Stream> make_stream() const = 0;
  virtual std::unique_ptr<Event> make_event() const = 0;
  virtual void synchronize(Stream stream) const = 0;

  /// Records, without running it, what `work` queues on `stream`. The CPU keeps `work` itself.
  virtual Graph capture(Stream stream, std::function<void()> work) const = 0;
  virtual bool is_capturing(Stream stream) const = 0;
};

/// Throws a `DeviceError` that says why if the device cannot be used.
std::shared_ptr<const Driver> open(Device device);

/// Whether this build holds CUDA kernels.
bool built_with_cuda();

/// The GPUs that this process may use: 0 on a machine without one, and in a build without CUDA.
/// A GPU that is present but unusable is a `DeviceError` that says why.
int cuda_device_count();

// The two halves of `open`.
std::shared_ptr<const Driver> open_cpu();
std::shared_ptr<const Driver> open_cuda(int index);

}  // namespace octavo::device
