#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/integer.h"

namespace octavo::device {

constexpr int cache_line_bytes = 64;
/// Also the lanes of the widest vector.
constexpr int cache_line_floats = cache_line_bytes / sizeof(float);

/// A kernel's working memory. It starts on a cache line and never shrinks.
class AlignedBuffer {
 public:
  /// Makes room for `count` elements. If the buffer grows, what it held is lost.
  template <class T>
  T* reserve(std::int64_t count) {
    const std::size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    return as<T>();
  }

  template <class T>
  T* as() {
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(cache_line_bytes) Line {
    std::array<std::byte, cache_line_bytes> bytes;
  };

  std::vector<Line> lines_;
};

}  // namespace octavo::device
