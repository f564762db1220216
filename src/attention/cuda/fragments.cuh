#pragma once

// Operands of `mma.sync`, 16 rows by 16 channels each, from swizzled tiles in shared memory.

#include "attention/cuda/layout.h"
#include "device/cuda/widen.cuh"

namespace octavo::attention::cuda {

/// Which side of A × B a fragment is for. As B it serves two products, words (0, 1) and (2, 3).
enum class Side : std::uint8_t { a, b };

/// Reads a tile whose rows are `HeadDim` elements of `Format`, widening FP8 on the way.
template <DType Format, int HeadDim, int Rows>
struct TileReader {
  using Layout = TileLayout<Rows, HeadDim * size_of(Format)>;

  SharedAddress tile;

  /// For a product that sums over channels: Q or K.
  template <Side As>
  __device__ __forceinline__ Fragment by_channels(int row, int channel) const {
    return load<false, As == Side::a>(row, channel);
  }

  /// For a product that sums over rows: V. See `value_channel` for the order of its channels.
  template <Side As>
  __device__ __forceinline__ Fragment by_rows(int row, int channel) const {
    return load<true, As == Side::b>(row, channel);
  }

 private:
  /// With `RowsFirst`, word 1 is the second eight rows; without, the second half of the channels.
  template <bool Transpose, bool RowsFirst>
  __device__ __forceinline__ Fragment load(int row, int channel) const {
    const int lane = lane_index();
    const SharedAddress block = tile + row * Layout::pitch;
    if constexpr (size_of(Format) == 2) {
      const int lane_row = RowsFirst ? lane % 16 : lane % 8 + lane / 16 * 8;
      const int lane_unit = RowsFirst ? lane / 16 : lane / 8 % 2;
      return load_four_matrices<Transpose>(block +
                                           Layout::offset(lane_row, (channel / 8) ^ lane_unit));
    } else {
      // A transposing load moves pairs of bytes: a word is two channels of one key, then of the
      // next.
      constexpr Pairing pairing = Transpose ? Pairing::alternate : Pairing::adjacent;
      const uint2 codes =
          load_two_matrices<Transpose>(block + Layout::offset(lane % 16, channel / 16));
      const uint2 top = widen<Format, pairing>(codes.x);
      const uint2 bottom = widen<Format, pairing>(codes.y);
      return RowsFirst ? Fragment{{top.x, bottom.x, top.y, bottom.y}}
                       : Fragment{{top.x, top.y, bottom.x, bottom.y}};
    }
  }
};

}  // namespace octavo::attention::cuda
