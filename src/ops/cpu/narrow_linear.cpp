// The GEMM of a few rows with a panel of narrow weights. Compiled once for each instruction set.
//
// As in linear.cpp, each output has a lane of its own. The inputs of each run of columns are
// rounded to 16-bit integers, in steps of 1/32767 of the largest. Their products with the codes
// less the zero point are summed exactly, and then scaled and added to the total.

#include <cmath>
#include <cstring>
#include <span>

#include "device/cpu/prefetch.h"
#include "device/cpu/simd_pairs.h"
#include "ops/cpu/narrow_matrix.h"
#include "ops/cpu/strip.h"

namespace octavo::ops::cpu {
OCTAVO_SIMD_BEGIN
namespace {

using simd::Floats;
using simd::Ints;
using simd::lanes;
using simd::Pairs;
using RunNote = NarrowMatrix::RunNote;

constexpr int panel_rows = NarrowMatrix::panel_rows;
constexpr int step_columns = NarrowMatrix::step_columns;
constexpr int run_steps = NarrowMatrix::run_steps;
constexpr int run_columns = run_steps * step_columns;

/// A tile's input in the kernel's order.
struct Tile {
  Tile(const Gemm& gemm, Range rows)
      : x(static_cast<std::int16_t*>(gemm.packed) +
          rows.begin * packed_row_bytes(gemm.weights, sizeof(*x)) / sizeof(*x)),
        notes(reinterpret_cast<RunNote*>(x + rows.size() * gemm.weights.depth())) {}

  std::int16_t* x;  ///< [steps, rows, step_columns]
  RunNote* notes;   ///< [runs, rows]
};

/// Rounds `count` inputs. If one is not finite, the unit is NaN.
RunNote round_run(const float* x, int count, std::int16_t (&rounded)[run_columns]) {
  constexpr float largest = 32767;
  constexpr float negligible = 0x1p-100F;
  constexpr float rounder = 0x1.8p23F;  // leaves the nearest integer in a sum's last bits
  Floats peaks = {};
  for (int i = 0; i < count; i += lanes) {
    const Floats some = simd::load(x + i, count - i);
    peaks = simd::max(simd::max(some, -some), peaks);
  }
  const float peak = simd::max_of(peaks);
  const float inverse = peak > negligible ? largest / peak : 0;
  Floats sums = {};
  for (int i = 0; i < count; i += lanes) {
    const Floats shifted = simd::load(x + i, count - i) * inverse + rounder;
    const auto integers = __builtin_convertvector(simd::bits_of(shifted), simd::Shorts);
    std::memcpy(rounded + i, &integers, sizeof(integers));
    sums += shifted - rounder;
  }
  const float sum = simd::sum_of(sums);
  if (std::isnan(sum)) return {.unit = sum, .sum = 0};
  return {.unit = peak > negligible ? peak / largest : 0, .sum = static_cast<std::int32_t>(sum)};
}

/// Packs a row of input for the tile's row `r`, of `rows`.
void pack_row(const float* x, const NarrowMatrix::Columns& columns, Tile tile, int r, int rows) {
  float gathered[run_columns];
  std::int16_t rounded[run_columns];
  std::int64_t first = 0;
  for (const int steps : columns.group_steps) {
    for (int done = 0; done < steps; done += run_steps, tile.notes += rows) {
      const int count = std::min(run_steps, steps - done) * step_columns;
      for (int i = 0; i < count && !columns.sources.empty(); ++i) {
        gathered[i] = columns.sources[first + i] < 0 ? 0 : x[columns.sources[first + i]];
      }
      tile.notes[r] = round_run(columns.sources.empty() ? x + first : gathered, count, rounded);
      for (int i = 0; i < count; i += step_columns, tile.x += rows * step_columns) {
        std::copy_n(rounded + i, step_columns, tile.x + r * step_columns);
      }
      first += count;
    }
  }
}

void pack(const Gemm& gemm, std::int64_t tile) {
  const NarrowMatrix& weights = NarrowMatrix::of(gemm.weights);
  const Range rows = share_of(gemm.rows, gemm.tiles, tile);
  for (int r = 0; r < rows.size(); ++r) {
    pack_row(gemm.x + (rows.begin + r) * weights.shape().columns, weights.columns(gemm.expert),
             Tile(gemm, rows), r, static_cast<int>(rows.size()));
  }
}

/// One tile's share of one panel.
struct Patch {
  const NarrowMatrix& weights;
  std::span<const int> group_steps;
  Tile tile;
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

/// The codes of a step's columns 2 × `pair` and the next, for the rows whose first word is at
/// `words`. Those of e2m1 become twice their value.
template <Code Kind>
[[gnu::always_inline]] inline Pairs load_pair(const std::byte* words, int pair) {
  constexpr int bits = bits_of(Kind);
  constexpr int in_word = 16 / bits;
  constexpr std::int16_t mask = bits == 4 ? 0xf : 0xff;
  const std::byte* own = words + pair / in_word * panel_rows * sizeof(std::uint32_t);
  const auto codes =
      reinterpret_cast<Pairs>(simd::load_bytes<simd::Words>(own) >> pair % in_word * bits);
  return Kind == Code::e2m1 ? simd::double_e2m1(codes) : codes & mask;
}

/// Starts a run's sums at what the zero points take from them. Without any, those are the middle.
template <Code Kind, int Rows, int Vectors>
[[gnu::always_inline]] inline void start_sums(const RunNote* notes, const std::byte* zero_points,
                                              Ints (&sums)[Rows][Vectors]) {
  constexpr int middle = Kind == Code::e2m1 ? 0 : 1 << (bits_of(Kind) - 1);
  OCTAVO_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    if (Kind == Code::e2m1 || zero_points == nullptr) {
      OCTAVO_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = Ints{} - middle * notes[r].sum;
    } else {
      const Ints points = -reinterpret_cast<Ints>(load_byte_lanes(zero_points + v * lanes));
      OCTAVO_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = points * notes[r].sum;
    }
  }
}

template <Code Kind, int Rows, int Vectors>
[[gnu::always_inline]] inline void add_step(const std::int16_t* x, const std::byte* words,
                                            Ints (&sums)[Rows][Vectors]) {
  OCTAVO_UNROLL
  for (int pair = 0; pair < step_columns / 2; ++pair) {
    Pairs codes[Vectors];
    OCTAVO_UNROLL
    for (int v = 0; v < Vectors; ++v) codes[v] = load_pair<Kind>(words + v * sizeof(Pairs), pair);
    OCTAVO_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Ints inputs = Ints{} + simd::load_bytes<std::int32_t>(x + r * step_columns + 2 * pair);
      OCTAVO_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = simd::add_products(codes[v], reinterpret_cast<Pairs>(inputs), sums[r][v]);
      }
    }
  }
}

/// Computes `Rows` × `Vectors` vectors of output, from the panel's row `first` on.
template <Code Kind, int Rows, int Vectors, bool Prefetches = true>
void multiply_strip(const Patch& patch, int first, Prefetcher prefetcher) {
  // A step of the strip, and a line more for its share of the scales.
  constexpr int lines = Vectors * lanes * bits_of(Kind) / device::cache_line_bytes + 1;
  const ScaleType scale_type = patch.weights.scale_type();
  const bool has_zero_points = patch.weights.has_zero_points();
  const bool has_factors = patch.weights.has_factors();
  const std::byte* next = patch.panel + (has_factors ? panel_rows * sizeof(float) : 0);
  Tile tile = patch.tile;
  Floats totals[Rows][Vectors] = {};
  for (const int steps : patch.group_steps) {
    const std::byte* scales = next;
    next += panel_rows * size_of(scale_type);
    const std::byte* zero_points = has_zero_points ? next + first : nullptr;
    if (has_zero_points) next += panel_rows;
    for (int left = steps; left > 0; left -= run_steps, tile.notes += Rows) {
      Ints sums[Rows][Vectors];
      start_sums<Kind>(tile.notes, zero_points, sums);
      OCTAVO_PRAGMA(GCC unroll 1)
      for (int step = std::min(left, run_steps); step > 0; --step) {
        if constexpr (Prefetches) prefetcher.step<lines>();
        add_step<Kind>(tile.x, next + first * sizeof(std::uint32_t), sums);
        tile.x += Rows * step_columns;
        next += panel_rows * bits_of(Kind);
      }
      OCTAVO_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Floats scale = load_scales(scales, scale_type, first + v * lanes);
        OCTAVO_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Floats sum = __builtin_convertvector(sums[r][v], Floats);
          totals[r][v] = simd::fma(sum * tile.notes[r].unit, scale, totals[r][v]);
        }
      }
    }
  }
  for (int v = 0; v < Vectors; ++v) {
    Floats factor = simd::splat(Kind == Code::e2m1 ? 0.5F : 1);
    if (has_factors) factor *= load_scales(patch.panel, ScaleType::f32, first + v * lanes);
    for (int r = 0; r < Rows; ++r) totals[r][v] *= factor;
  }
  store_strip(totals, patch.out, first);
}

/// Meanwhile fetches `bytes` bytes from `upcoming` on.
template <Code Kind, int Rows = max_tile_rows>
void multiply_patch(const Patch& patch, std::int64_t rows, const std::byte* upcoming,
                    std::int64_t bytes) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_patch<Kind, Rows - 1>(patch, rows, upcoming, bytes);
  }
  constexpr int vectors = strip_vectors(Rows, panel_rows);
  constexpr int strips = panel_rows / (vectors * lanes);
  if constexpr (strips == 1) {
    // One strip reads the panel sequentially, so the hardware prefetcher can follow it.
    if (!device::streams_need_prefetch()) {
      return multiply_strip<Kind, Rows, vectors, /*Prefetches=*/false>(patch, 0, {});
    }
  }
  const std::int64_t pace = ceil_div(bytes * step_columns, strips * patch.weights.depth());
  for (int strip = 0; strip < strips; ++strip) {
    multiply_strip<Kind, Rows, vectors>(patch, strip * vectors * lanes,
                                        {.next = upcoming + strip * bytes / strips, .pace = pace});
  }
}

template <Code Kind>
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
      multiply_patch<Kind>({.weights = weights,
                            .group_steps = weights.columns(gemm.expert).group_steps,
                            .tile = Tile(gemm, rows),
                            .panel = weights.panel(gemm.expert, panel),
                            .out = output_of(gemm, rows, panel)},
                           rows.size(), upcoming, share);
    }
  }
}

template <Code Kind>
constexpr LinearKernel narrow_kernel = {.max_tile_rows = max_tile_rows,
                                        .packed_bytes = sizeof(std::int16_t),
                                        .pack = pack,
                                        .multiply = multiply<Kind>};

}  // namespace

constexpr NarrowKernels narrow_kernels = {.int4 = narrow_kernel<Code::int4>,
                                          .int8 = narrow_kernel<Code::int8>,
                                          .e2m1 = narrow_kernel<Code::e2m1>};

OCTAVO_SIMD_END
}  // namespace octavo::ops::cpu

OCTAVO_EXPORT_KERNELS(ops::cpu::NarrowKernels, ops::cpu::narrow_kernels)
