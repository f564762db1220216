#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "model/checkpoint.h"
#include "model/shard.h"

namespace octavo::model {

/// A dense matrix of elements of any type, on the host.
struct Slab {
  Slab(std::int64_t rows, std::int64_t columns, int bytes_each)
      : height(rows),
        width(columns),
        element_bytes(bytes_each),
        data(rows * columns * bytes_each) {}

  std::byte* at(std::int64_t row, std::int64_t column = 0) {
    return data.data() + (row * width + column) * element_bytes;
  }
  const std::byte* at(std::int64_t row, std::int64_t column = 0) const {
    return data.data() + (row * width + column) * element_bytes;
  }
  Slab transposed() const;

  std::int64_t height;
  std::int64_t width;
  int element_bytes;  ///< 1, 2 or 4
  std::vector<std::byte> data;
};

/// A stored matrix, or a stack of them, that is read a window at a time.
class Grid {
 public:
  /// Checks that `tensor` has the shape `each`, after an axis of `stack` experts unless that is 0.
  /// All axes of `each` but the first make up a row.
  Grid(const FoundTensor& tensor, int stack, Shape each);

  const FoundTensor& tensor() const { return tensor_; }

  /// Whole rows, as they are stored.
  void read_rows(int expert, Range rows, void* target) const;
  Slab rows(int expert, Range range) const;
  /// Whole columns, each of which becomes a row.
  Slab columns(int expert, Range range) const;

 private:
  FoundTensor tensor_;
  std::int64_t height_;
  std::int64_t width_ = 1;
};

}  // namespace octavo::model
