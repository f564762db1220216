#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace octavo {

/// 64 random bits that depend on nothing but the arguments: draw `index` of SplitMix64's sequence.
OCTAVO_HOST_DEVICE constexpr std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

/// Uniform on the open interval (0, 1).
OCTAVO_HOST_DEVICE constexpr float random_uniform(std::uint64_t seed, std::uint64_t index) {
  return (static_cast<float>(random_bits(seed, index) >> 41) + 0.5F) * 0x1p-23F;
}

/// Close to a standard normal, and cheap: the scaled sum of four uniforms.
OCTAVO_HOST_DEVICE constexpr float random_bell(std::uint64_t seed, std::uint64_t index) {
  const std::uint64_t bits = random_bits(seed, index);
  const auto sum = static_cast<int>((bits & 0xffff) + ((bits >> 16) & 0xffff) +
                                    ((bits >> 32) & 0xffff) + (bits >> 48));
  return static_cast<float>(sum - 2 * 0xffff) * (1.7320508F / 0x10000);
}

}  // namespace octavo
