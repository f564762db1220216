#include "core/aliasing.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstdlib>

namespace octavo {
namespace {

/// The bytes that a view covers: one element at `start`, repeated along each axis in turn.
struct Footprint {
  struct Axis {
    std::int64_t count;
    std::int64_t stride;  ///< in bytes, and never negative
  };

  explicit Footprint(const TensorView& view)
      : start(std::bit_cast<std::intptr_t>(view.data)), element(size_of(view.dtype)) {
    for (int axis = 0; axis < view.rank; ++axis) {
      if (view.shape[axis] < 2) continue;
      const std::int64_t stride = view.strides[axis] * element;
      start += std::min<std::int64_t>(0, (view.shape[axis] - 1) * stride);
      int place = rank++;
      for (; place > 0 && axes[place - 1].stride > std::abs(stride); --place) {
        axes[place] = axes[place - 1];
      }
      axes[place] = {view.shape[axis], std::abs(stride)};
    }
  }

  std::int64_t extent() const {
    std::int64_t bytes = element;
    for (int axis = 0; axis < rank; ++axis) bytes += (axes[axis].count - 1) * axes[axis].stride;
    return bytes;
  }

  Axis outer() const { return rank > 0 ? axes[rank - 1] : Axis{1, 0}; }

  /// What is left at one index of the outermost axis.
  Footprint at(std::int64_t index) const {
    Footprint inner = *this;
    inner.start += index * outer().stride;
    --inner.rank;
    return inner;
  }

  std::int64_t start;
  std::int64_t element;
  std::array<Axis, TensorView::max_rank> axes = {};  ///< by rising stride
  int rank = 0;
};

bool meet(const Footprint& a, const Footprint& b) {
  if (a.start + a.extent() <= b.start || b.start + b.extent() <= a.start) return false;
  const auto [count, stride] = a.outer();
  if (stride < b.outer().stride) return meet(b, a);
  if (stride == 0) return true;
  // With equal strides, the pattern repeats, so the first two slices that can meet `b` decide it.
  const std::int64_t first = std::max<std::int64_t>(0, (b.start - a.start) / stride);
  return (first < count && meet(a.at(first), b)) || (first + 1 < count && meet(a.at(first + 1), b));
}

}  // namespace

bool overlaps_itself(const TensorView& view) {
  if (view.elements() == 0) return false;
  for (Footprint rest(view); rest.rank > 0; rest = rest.at(0)) {
    if (rest.outer().stride < rest.at(0).extent()) return true;
  }
  return false;
}

bool overlap(const TensorView& a, const TensorView& b) {
  if (a.elements() == 0 || b.elements() == 0 || a.device != b.device) return false;
  return meet(Footprint(a), Footprint(b));
}

bool are_same(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.rank != b.rank || size_of(a.dtype) != size_of(b.dtype)) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace octavo
