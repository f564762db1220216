#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "device/tensor.h"

namespace octavo::model {

/// Counts, on the device, the keys' and values' elements that were too large for the cache. Copies
/// share the counts.
class Saturation {
 public:
  /// Of K and of V.
  using Counts = std::array<std::int64_t, 2>;

  Saturation(Device device, int layers);

  /// As `ops::RopeAndAppend` takes them.
  TensorView counters(int layer) const { return counts_.select(0, layer); }
  /// One for each layer. Any thread may call it, and it waits for no step.
  std::vector<Counts> read() const;

 private:
  std::shared_ptr<const device::Driver> driver_;
  std::shared_ptr<const Stream> stream_;
  device::Tensor counts_;
};

}  // namespace octavo::model
