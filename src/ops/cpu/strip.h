#pragma once

// What the GEMM kernels share. A strip is a few rows of input by a few vectors of a panel's rows.

#include <algorithm>

#include "device/cpu/aligned_buffer.h"
#include "device/cpu/simd_codec.h"
#include "ops/cpu/kernels.h"

namespace octavo::ops::cpu {
OCTAVO_SIMD_BEGIN

/// With two vectors a row, the sums fill three quarters of the registers.
constexpr int max_tile_rows = simd::registers * 3 / 8;

/// Few rows take wider strips, to have enough sums in flight.
constexpr int strip_vectors(std::int64_t rows, int panel_rows) {
  return std::min(rows <= 2 ? 4 : 2, panel_rows / simd::lanes);
}

/// Fetches the weights that come next at an even pace, so that memory and arithmetic overlap.
struct Prefetcher {
  const std::byte* next;
  std::int64_t pace;  ///< bytes a step

  template <int Lines>
  [[gnu::always_inline]] void step() {
    OCTAVO_UNROLL
    for (int line = 0; line < Lines; ++line) {
      __builtin_prefetch(next + line * device::cache_line_bytes, 0, 2);
    }
    next += pace;
  }
};

/// Where one tile's products with one panel go.
struct PatchOutput {
  float* first;
  std::int64_t stride;
  std::int64_t columns;  ///< from `first` to the row's end
};

inline PatchOutput output_of(const Gemm& gemm, Range rows, std::int64_t panel) {
  const std::int64_t width = gemm.weights.shape().rows;
  const std::int64_t column = panel * gemm.weights.panel_shape().rows;
  return {gemm.out + rows.begin * width + column, width, width - column};
}

/// Writes the sums of the panel's rows from `first` on.
template <int Rows, int Vectors>
[[gnu::always_inline]] inline void store_strip(const simd::Floats (&sums)[Rows][Vectors],
                                               const PatchOutput& out, int first) {
  // A panel that hangs over the edge goes through a buffer, to keep the sums in registers.
  constexpr int width = Vectors * simd::lanes;
  float edge[Rows][width];
  const std::int64_t wanted = out.columns - first;
  float* target = wanted >= width ? out.first + first : edge[0];
  const std::int64_t stride = wanted >= width ? out.stride : width;
  OCTAVO_UNROLL
  for (int r = 0; r < Rows; ++r) {
    OCTAVO_UNROLL
    for (int v = 0; v < Vectors; ++v)
      simd::store(sums[r][v], target + r * stride + v * simd::lanes);
  }
  if (wanted <= 0 || wanted >= width) return;
  for (int r = 0; r < Rows; ++r) std::copy_n(edge[r], wanted, out.first + r * out.stride + first);
}

OCTAVO_SIMD_END
}  // namespace octavo::ops::cpu
