#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "device/tensor.h"

namespace octavo::model {

/// Pairs of numbers that ops raise on the device, from 0. Copies share them.
class Counters {
 public:
  using Pair = std::array<std::int64_t, 2>;

  Counters(Device device, int pairs);

  /// As ops take it.
  TensorView pair(int index) const { return counts_.select(0, index); }
  /// Any thread may call it, and it waits for no step.
  std::vector<Pair> read() const;

 private:
  std::shared_ptr<const device::Driver> driver_;
  std::shared_ptr<const Stream> stream_;
  device::Tensor counts_;
};

}  // namespace octavo::model
