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
  static BorrowedTensor for_call(nanobind::handle array, const char* name, Access access,
                                 std::optional<DType> holds = {});

 private:
  nanobind::ndarray<nanobind::ro> array_;
};

/// An array that is kept from call to call. A PyTorch tensor's memory can move in between, as by
/// `share_memory_` or `resize_`, so it is looked up each time.
class HeldArray {
 public:
  HeldArray(nanobind::handle array, const char* name, Access access,
            std::optional<DType> holds = {});

  /// Good until the Python call ends.
  TensorView view() const;

 private:
  nanobind::object tensor_;  ///< null unless it is PyTorch's
  BorrowedTensor fixed_;     ///< any other array
  const char* name_;
  Access access_;
  std::optional<DType> holds_;
};

/// Copies a sequence of ints, or a host array of int32 or int64.
std::vector<std::int32_t> copy_indices(nanobind::handle values, const char* name);

}  // namespace octavo::python
