// The GEMM of a few rows with a panel of narrow weights. Compiled once for each instruction set.
//
// As in linear.cpp, each output has a lane of its own. A group's products with the bare codes are
// summed apart. Then the zero point's share is taken off, which is the zero point times the sum of
// the group's inputs, and the rest is scaled and added to the total.

#include <span>

#include "ops/cpu/narrow_math.h"
#include "ops/cpu/strip.h"

namespace octavo::ops::cpu {
OCTAVO_SIMD_BEGIN
namespace {

using simd::Floats;
using simd::lanes;

constexpr int panel_rows = NarrowMatrix::panel_rows;
constexpr int step_columns = NarrowMatrix::step_columns;

/// A tile's input in the kernel's order.
template <class Math>
struct Tile {
  Tile(const Gemm& gemm, Range rows) {
    const std::int64_t row_bytes = packed_row_bytes(gemm.weights, sizeof(*x));
    x = reinterpret_cast<typename Math::Input*>(static_cast<std::byte*>(gemm.packed) +
                                                rows.begin * row_bytes);
    sums = reinterpret_cast<float*>(x + rows.size() * gemm.weights.depth());
  }

  typename Math::Input* x;  ///< [steps, rows, step_columns]
  float* sums;              ///< with zero points: [groups, rows]
};

/// A row's inputs for one step of the padded columns.
[[gnu::always_inline]] inline void gather_step(const float* row, std::span<const int> sources,
                                               std::int64_t step, StepInputs& x) {
  const std::int64_t first = step * step_columns;
  if (sources.empty()) {
    std::memcpy(x, row + first, sizeof(x));
    return;
  }
  for (int i = 0; i < step_columns; ++i)
    x[i] = sources[first + i] < 0 ? 0 : row[sources[first + i]];
}

template <class Math>
void pack(const Gemm& gemm, std::int64_t index) {
  const NarrowMatrix& weights = NarrowMatrix::of(gemm.weights);
  const NarrowMatrix::Columns& columns = weights.columns(gemm.expert);
  const Range rows = share_of(gemm.rows, gemm.tiles, index);
  const Tile<Math> tile(gemm, rows);
  for (std::int64_t r = 0; r < rows.size(); ++r) {
    const float* row = gemm.x + (rows.begin + r) * weights.shape().columns;
    std::int64_t step = 0;
    for (std::int64_t group = 0; group < std::ssize(columns.group_steps); ++group) {
      StepInputs sums = {};
      for (int left = columns.group_steps[group]; left > 0; --left, ++step) {
        StepInputs x;
        gather_step(row, columns.sources, step, x);
        Math::store(x, tile.x + (step * rows.size() + r) * step_columns);
        for (int i = 0; i < step_columns; ++i) sums[i] += x[i];
      }
      if (!weights.has_zero_points()) continue;
      for (int i = 1; i < step_columns; ++i) sums[0] += sums[i];
      tile.sums[group * rows.size() + r] = sums[0];
    }
  }
}

/// One tile's share of one panel.
template <class Math>
struct Patch {
  const NarrowMatrix& weights;
  std::span<const int> group_steps;
  Tile<Math> tile;
  const std::byte* panel;
  PatchOutput out;
};

[[gnu::always_inline]] inline simd::Words load_byte_lanes(const std::byte* bytes) {
  return simd::zero_extend(simd::load_sign_extended(bytes)) & 0xff;
}

/// Of a vector of the panel's rows, from `row` on.
[[gnu::always_inline]] inline Floats load_scales(const std::byte* scales, ScaleType type, int row) {
  if (type == ScaleType::f16) return simd::load(reinterpret_cast<const Float16*>(scales) + row);
  if (type == ScaleType::bf16) return simd::load(reinterpret_cast<const BFloat16*>(scales) + row);
  if (type == ScaleType::e4m3) return simd::load(reinterpret_cast<const E4M3*>(scales) + row);
  if (type == ScaleType::e8m0) return simd::from_bits(load_byte_lanes(scales + row) << 23);
  return simd::load(reinterpret_cast<const float*>(scales) + row);
}

/// `words` are the strip's first.
template <class Math, int Rows, int Vectors>
[[gnu::always_inline]] inline void add_step(const Math& math, const typename Math::Input* x,
                                            const std::byte* words, Floats (&sums)[Rows][Vectors]) {
  OCTAVO_UNROLL
  for (int part = 0; part < Math::parts; ++part) {
    OCTAVO_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const auto weights = math.weights(words + v * sizeof(simd::Words), part);
      OCTAVO_UNROLL
      for (int r = 0; r < Rows; ++r) {
        sums[r][v] = Math::add(x + r * step_columns, part, weights, sums[r][v]);
      }
    }
  }
}

/// sums[r][v] += of_row[r] × of_lane
template <int Rows, int Vectors>
[[gnu::always_inline]] inline void add_outer(const float* of_row, Floats of_lane, int v,
                                             Floats (&sums)[Rows][Vectors]) {
  OCTAVO_UNROLL
  for (int r = 0; r < Rows; ++r)
    sums[r][v] = simd::fma(simd::splat(of_row[r]), of_lane, sums[r][v]);
}

/// Computes `Rows` × `Vectors` vectors of output, from the panel's row `first` on.
template <class Math, int Rows, int Vectors>
void multiply_strip(const Patch<Math>& patch, int first, Prefetcher prefetcher) {
  // A step of the strip, and a line more for its share of the scales.
  constexpr int lines = Vectors * lanes * Math::bits / device::cache_line_bytes + 1;
  const Math math(patch.weights.elements());
  const ScaleType scale_type = patch.weights.scale_type();
  const bool has_zero_points = patch.weights.has_zero_points();
  const std::byte* next = patch.panel + (patch.weights.has_factors() ? panel_rows * 4 : 0);
  const auto* x = patch.tile.x;
  const float* input_sums = patch.tile.sums;
  Floats totals[Rows][Vectors] = {};
  for (const int steps : patch.group_steps) {
    const std::byte* scales = next;
    const std::byte* zero_points = scales + panel_rows * size_of(scale_type);
    next = zero_points + (has_zero_points ? panel_rows : 0);
    Floats sums[Rows][Vectors] = {};
    OCTAVO_PRAGMA(GCC unroll 1)
    for (int step = 0; step < steps; ++step) {
      prefetcher.step<lines>();
      add_step(math, x, next + first * sizeof(std::uint32_t), sums);
      x += Rows * step_columns;
      next += panel_rows * Math::bits;
    }
    OCTAVO_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int row = first + v * lanes;
      if (has_zero_points) {
        add_outer(input_sums, -signed_field<8>(load_byte_lanes(zero_points + row), 0), v, sums);
      }
      const Floats scale = load_scales(scales, scale_type, row);
      OCTAVO_UNROLL
      for (int r = 0; r < Rows; ++r) totals[r][v] = simd::fma(sums[r][v], scale, totals[r][v]);
    }
    if (has_zero_points) input_sums += Rows;
  }
  for (int v = 0; v < Vectors && patch.weights.has_factors(); ++v) {
    const Floats factor = load_scales(patch.panel, ScaleType::f32, first + v * lanes);
    for (int r = 0; r < Rows; ++r) totals[r][v] *= factor;
  }
  store_strip(totals, patch.out, first);
}

/// Meanwhile fetches `bytes` bytes from `upcoming` on.
template <class Math, int Rows = max_tile_rows>
void multiply_patch(const Patch<Math>& patch, std::int64_t rows, const std::byte* upcoming,
                    std::int64_t bytes) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_patch<Math, Rows - 1>(patch, rows, upcoming, bytes);
  }
  constexpr int vectors = strip_vectors(Rows, panel_rows);
  constexpr int strips = panel_rows / (vectors * lanes);
  const std::int64_t pace = ceil_div(bytes * step_columns, strips * patch.weights.depth());
  for (int strip = 0; strip < strips; ++strip) {
    multiply_strip<Math, Rows, vectors>(patch, strip * vectors * lanes,
                                        {.next = upcoming + strip * bytes / strips, .pace = pace});
  }
}

template <class Math>
void multiply(const Gemm& gemm, Range tiles, Range panels) {
  const NarrowMatrix& weights = NarrowMatrix::of(gemm.weights);
  // A panel that is read once is streamed. Several passes over one share out the whole next panel.
  const bool is_one_pass =
      gemm.tiles == 1 && strip_vectors(gemm.rows, panel_rows) * lanes == panel_rows;
  const std::int64_t ahead = is_one_pass ? 4096 : weights.panel_bytes();
  const std::int64_t share = weights.panel_bytes() / tiles.size();
  for (std::int64_t panel = panels.begin; panel < panels.end; ++panel) {
    const std::byte* upcoming = weights.panel(gemm.expert, panel) + ahead;
    for (std::int64_t tile = tiles.begin; tile < tiles.end; ++tile, upcoming += share) {
      const Range rows = share_of(gemm.rows, gemm.tiles, tile);
      multiply_patch<Math>({.weights = weights,
                            .group_steps = weights.columns(gemm.expert).group_steps,
                            .tile = Tile<Math>(gemm, rows),
                            .panel = weights.panel(gemm.expert, panel),
                            .out = output_of(gemm, rows, panel)},
                           rows.size(), upcoming, share);
    }
  }
}

template <class Math>
constexpr LinearKernel narrow_kernel = {.max_tile_rows = max_tile_rows,
                                        .packed_bytes = sizeof(typename Math::Input),
                                        .pack = pack<Math>,
                                        .multiply = multiply<Math>};

}  // namespace

constexpr NarrowKernels narrow_kernels = {.int4 = narrow_kernel<Int4Math>,
                                          .int8 = narrow_kernel<Int8Math>,
                                          .e2m1 = narrow_kernel<E2M1Math>};

OCTAVO_SIMD_END
}  // namespace octavo::ops::cpu

OCTAVO_EXPORT_KERNELS(ops::cpu::NarrowKernels, ops::cpu::narrow_kernels)
