#pragma once

#include "octavo/tensor.h"
#include "ops/cuda/packed/layout.h"
#include "ops/narrow.h"

struct CUstream_st;

namespace octavo::ops::cuda::packed {

/// One part of each of some rows, on the device.
struct Strided {
  const std::byte* first = nullptr;  ///< null if rows have no such part
  std::int64_t pitch = 0;

  OCTAVO_HOST_DEVICE const std::byte* of(std::int64_t row) const { return first + row * pitch; }
};

/// A run of stacked rows, with the parts of a `NarrowRow`.
struct StoredRows {
  std::int64_t first = 0;
  std::int64_t count = 0;
  Strided codes = {};
  Strided scales = {};
  Strided zero_points = {};
  Strided factors = {};
  ScaleType scale_type = ScaleType::f32;
  int groups = 0;
};

struct PackTarget {
  Stack stack;  ///< all zeros at first
  int rows;     ///< of each matrix
  DType math;
  ExpertTable groups;  ///< as in `Columns`
  ExpertTable codes;
};

void pack(const StoredRows& rows, const PackTarget& target, CUstream_st* stream);

}  // namespace octavo::ops::cuda::packed
