#pragma once

// Where a tile's elements lie in shared memory and in registers. Plain arithmetic, so the host can
// test it.

#include "core/host_device.h"

namespace octavo::device::cuda {

/// Rows move between memories in units of this many bytes.
constexpr int unit_bytes = 16;

/// A tile in shared memory, as `ldmatrix` and `wgmma` both like it. Long rows are cut into panels
/// 128 bytes wide. Within a panel, units are permuted so that the same unit of eight consecutive
/// rows covers every bank once.
template <int Rows, int RowBytes>
struct TileLayout {
  static_assert(Rows % 8 == 0 && (RowBytes == 64 || RowBytes % 128 == 0));

  static constexpr int rows = Rows;
  static constexpr int units = RowBytes / unit_bytes;  ///< in a row
  static constexpr int bytes = Rows * RowBytes;
  static constexpr int pitch = RowBytes < 128 ? RowBytes : 128;  ///< from one row to the next
  static constexpr int panel_bytes = Rows * pitch;

  /// Moving down by a multiple of eight rows only adds that many pitches.
  OCTAVO_HOST_DEVICE static constexpr int offset(int row, int unit) {
    const int twist = RowBytes == 64 ? (row >> 1) & 3 : row & 7;
    return (unit >> 3) * panel_bytes + row * pitch + ((unit & 7) ^ twist) * unit_bytes;
  }

  /// The offset of `fixed_rows` below `row`. Where that is a constant, so is most of the sum.
  OCTAVO_HOST_DEVICE static constexpr int offset_below(int fixed_rows, int row, int unit) {
    return fixed_rows / 8 * 8 * pitch + offset(fixed_rows % 8 + row, unit);
  }
};

/// In a product's result, a lane holds two neighbours of every eight columns. This is its i-th.
OCTAVO_HOST_DEVICE constexpr int accumulator_column(int lane, int i) {
  return i / 2 * 8 + lane % 4 * 2 + i % 2;
}

}  // namespace octavo::device::cuda
