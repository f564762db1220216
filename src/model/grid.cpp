#include "model/grid.h"

#include <algorithm>
#include <cstring>

namespace octavo::model {
namespace {

template <int Bytes>
void transpose(const Slab& from, Slab& to) {
  constexpr std::int64_t band = 16;  // rows, whose cache lines are then used whole
  for (std::int64_t first = 0; first < from.height; first += band) {
    const std::int64_t count = std::min(band, from.height - first);
    const std::int64_t stride = from.width * Bytes;
    for (std::int64_t column = 0; column < from.width; ++column) {
      const std::byte* source = from.at(first, column);
      std::byte* target = to.at(column, first);
      for (int i = 0; i < count; ++i) std::memcpy(target + i * Bytes, source + i * stride, Bytes);
    }
  }
}

}  // namespace

Slab Slab::transposed() const {
  Slab result(width, height, element_bytes);
  const auto copy = element_bytes == 4   ? transpose<4>
                    : element_bytes == 2 ? transpose<2>
                                         : transpose<1>;
  copy(*this, result);
  return result;
}

Grid::Grid(const FoundTensor& tensor, int stack, Shape each)
    : tensor_(tensor), height_(each.front()) {
  for (std::size_t axis = 1; axis < each.size(); ++axis) width_ *= each[axis];
  if (stack > 0) each.insert(each.begin(), stack);
  tensor.require_shape(each);
}

void Grid::read_rows(int expert, Range rows, void* target) const {
  tensor_.read((expert * height_ + rows.begin) * width_, rows.count * width_, target);
}

Slab Grid::rows(int expert, Range range) const {
  Slab slab(range.count, width_, tensor_.element_bytes());
  read_rows(expert, range, slab.at(0));
  return slab;
}

Slab Grid::columns(int expert, Range range) const {
  if (range.count == width_) return rows(expert, {0, static_cast<int>(height_)}).transposed();
  Slab slab(height_, range.count, tensor_.element_bytes());
  for (std::int64_t row = 0; row < height_; ++row) {
    tensor_.read((expert * height_ + row) * width_ + range.begin, range.count, slab.at(row));
  }
  return slab.transposed();
}

}  // namespace octavo::model
