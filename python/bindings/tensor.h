#pragma once

// Python's arrays as Octavo's views, by DLPack or the buffer protocol.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "octavo/tensor.h"

namespace octavo::python {

enum class Access : std::uint8_t { read, write };

/// A view that keeps a Python array's memory alive. An array of rank 0 is seen as one of shape [1].
class BorrowedTensor : public TensorView {
 public:
  BorrowedTensor() = default;

  /// Never copies. `name` starts every error message. `holds` is the format that the elements must
  /// have; it also lets unsigned integers of the same size stand for it.
  BorrowedTensor(nanobind::handle array, const char* name, Access access,
                 std::optional<DType> holds = {});

  /// Quicker, for a view that ends before the Python call does.
  static BorrowedTensor for_call(nanobind::handle array, const char* name, Access access);

 private:
  nanobind::ndarray<nanobind::ro> array_;
};

/// Copies a sequence of ints, or a host array of int32 or int64.
std::vector<std::int32_t> copy_indices(nanobind::handle values, const char* name);

}  // namespace octavo::python
