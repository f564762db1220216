#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/integer.h"

namespace octavo::engine {

/// The size to which a GPU pads `count` tokens or rows, so that few graphs serve every step: 1, 2,
/// 4, the multiples of 8, and from 128 on, 16 sizes to each doubling. `limit` is the last size.
constexpr int bucket_of(int count, int limit) {
  if (count == 0 || count >= limit) return count;
  const std::int64_t power = std::bit_ceil(static_cast<unsigned>(count));
  const std::int64_t size =
      count <= 8 ? power : round_up(std::int64_t{count}, std::max<std::int64_t>(8, power / 32));
  return static_cast<int>(std::min<std::int64_t>(size, limit));
}

/// The largest size that is at most `count` and needs no padding.
constexpr int bucket_within(int count, int limit) {
  while (bucket_of(count, limit) != count) --count;
  return count;
}

}  // namespace octavo::engine
