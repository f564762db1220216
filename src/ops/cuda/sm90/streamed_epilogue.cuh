#pragma once

// What becomes of the streamed GEMM's sums. A thread holds two rows of weights, eight apart, and of
// each the tokens that `accumulator_column` names.

#include "device/cuda/sm90/ptx.cuh"
#include "device/cuda/tile_layout.h"
#include "ops/activations.h"
#include "ops/cuda/block.cuh"

namespace octavo::ops::cuda::sm90 {

constexpr int streaming_warps = 2 * group_warps;

/// Where a tile's sums go, in a dense matrix of tokens by outputs.
struct OutputTile {
  std::int64_t token;
  int tokens;
  int output;
  int outputs;  ///< in the tile
  int width;

  /// Within the tile: the first of this thread's two rows of sums.
  __device__ __forceinline__ static int own_row() {
    return static_cast<int>(threadIdx.x / warp_size) * 16 + lane_index() / 4;
  }

  /// Stores `element(half, column)` for each of the thread's sums that the matrix has.
  template <int Columns, class T, class Element>
  __device__ __forceinline__ void store(T* matrix, Element element) const {
    const int first = accumulator_column(lane_index(), 0);
    T* corner = matrix + ((token + first) * width + output + own_row());
    const int ends[2] = {own_row() < outputs ? tokens - first : 0,
                         own_row() + 8 < outputs ? tokens - first : 0};
#pragma unroll
    for (int i = 0; i < 2 * Columns; ++i) {
      const int below = accumulator_column(0, i / 2);
      const T value = element(i % 2, i / 2);
      if (below < ends[i % 2]) corner[below * width + i % 2 * 8] = value;
    }
  }
};

template <int Columns>
__device__ __forceinline__ void store_sums(const TensorView& out, const OutputTile& tile,
                                           const float (&sums)[2][Columns]) {
  if (out.dtype == DType::f32) {
    return tile.store<Columns>(static_cast<float*>(out.data),
                               [&](int half, int column) { return sums[half][column]; });
  }
  with_16_bit_type(out.dtype, [&](auto type) {
    tile.store<Columns>(static_cast<std::uint16_t*>(out.data), [&](int half, int column) {
      return static_cast<std::uint16_t>(pack_pair(type.value, sums[half][column], 0));
    });
  });
}

/// Each warp's largest magnitude for each token of a tile.
template <int Tokens>
struct alignas(16) Peaks {
  float of[Tokens][streaming_warps];
};

/// The sums as e4m3, for all warps together. A tile is one group of columns. Successive calls must
/// alternate between two `peaks`.
template <int Columns>
__device__ __forceinline__ void store_codes(const Operand& out, const OutputTile& tile,
                                            const float (&sums)[2][Columns],
                                            Peaks<4 * Columns>& peaks) {
  const bool finds_scales = out.format.rounding == Rounding::per_group;
  if (finds_scales) {
#pragma unroll
    for (int i = 0; i < Columns; ++i) {
      float peak = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (OutputTile::own_row() + 8 * half < tile.outputs)
          peak = fmaxf(peak, fabsf(sums[half][i]));
      }
#pragma unroll
      for (int bit = 4; bit < warp_size; bit *= 2)
        peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, bit));
      if (lane_index() < 4)
        peaks.of[accumulator_column(lane_index(), i)][threadIdx.x / warp_size] = peak;
    }
    sync_two_groups(1);  // the peaks are written
  }
  // A lane finds the scale of a token or two, and tells the others.
  float inverses[ceil_div(4 * Columns, warp_size)];
#pragma unroll
  for (int i = 0; i * warp_size < 4 * Columns; ++i) {
    const int token = i * warp_size + lane_index();
    float scale = out.format.fixed_scale;
    if (finds_scales && token < tile.tokens) {
      scale = scale_for_peak(Octet::load(peaks.of[token], DType::f32, 0).peak());
      if (threadIdx.x < warp_size)
        out.scales[tile.output / group_columns * out.scale_stride() + tile.token + token] = scale;
    }
    inverses[i] = __fdividef(1, scale);
  }
  tile.store<Columns>(static_cast<std::uint8_t*>(out.elements.data), [&](int half, int column) {
    const float inverse =
        __shfl_sync(all_lanes, inverses[column / 8], accumulator_column(lane_index(), column));
    return __nv_cvt_float_to_fp8(sums[half][column] * inverse, __NV_SATFINITE, __NV_E4M3);
  });
}

}  // namespace octavo::ops::cuda::sm90
