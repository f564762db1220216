#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace octavo {

template <class A, class B>
OCTAVO_HOST_DEVICE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
OCTAVO_HOST_DEVICE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// Divides any value in [0, 2^31) by a fixed positive number, with one multiplication.
class Divisor {
 public:
  constexpr explicit Divisor(int divisor = 1) : divisor_(divisor) {
    while ((std::int64_t{1} << (shift_ - 31)) < divisor) ++shift_;
    multiplier_ = static_cast<std::uint32_t>(ceil_div(std::uint64_t{1} << shift_, divisor));
  }

  OCTAVO_HOST_DEVICE constexpr int value() const { return divisor_; }
  OCTAVO_HOST_DEVICE constexpr int quotient(int n) const {
    return static_cast<int>((std::uint64_t{multiplier_} * static_cast<std::uint32_t>(n)) >> shift_);
  }
  OCTAVO_HOST_DEVICE constexpr int remainder(int n) const { return n - quotient(n) * divisor_; }

 private:
  int divisor_;
  int shift_ = 31;
  std::uint32_t multiplier_ = 0;
};

}  // namespace octavo
