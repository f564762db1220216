#pragma once

#include <cstdint>
#include <initializer_list>

#include "device/driver.h"

namespace octavo::device {

/// A dense tensor that keeps its device memory alive. Copies share the memory.
class Tensor : public TensorView {
 public:
  Tensor() = default;

  /// Leaves the elements uninitialised.
  Tensor(const Driver& driver, DType dtype, std::initializer_list<std::int64_t> shape)
      : TensorView(dense(nullptr, dtype, driver.device(), shape)),
        memory_(driver.allocate(bytes())) {
    data = memory_.get();
  }

  std::size_t bytes() const { return static_cast<std::size_t>(elements()) * size_of(dtype); }

 private:
  Allocation memory_;
};

}  // namespace octavo::device
