// The GEMM of a few rows with a panel of weights. Compiled once for each instruction set.
//
// Each output has a lane of its own, and is summed there from the first column to the last. How
// rows and panels are grouped, and on which thread, therefore cannot change its bits.

#include <algorithm>
#include <type_traits>

#include "ops/cpu/packed_matrix.h"
#include "ops/cpu/strip.h"

namespace octavo::ops::cpu {
OCTAVO_SIMD_BEGIN
namespace {

using simd::Floats;
using simd::lanes;

constexpr int panel_rows = PackedMatrix::panel_rows;
constexpr int chunk_columns = PackedMatrix::chunk_columns;
/// A step takes two columns of a panel.
template <class Math>
constexpr int step_bytes = 2 * panel_rows * sizeof(typename Math::Weight);

// The kinds of arithmetic. Each says how it stores x, and how `add` multiplies one step's
// inputs by the weights of the `lanes` panel rows from `row` on, in `parts` instructions.

struct WidenedFloat16 {
  using Weight = Float16;
  using Input = float;
  static constexpr int parts = 2;

  static Floats weights(const std::byte* step, int row, int part) {
    return simd::load(reinterpret_cast<const Float16*>(step) + part * panel_rows + row);
  }
  static Floats add(const Input* x, int part, Floats weights, Floats sum) {
    return simd::fma(simd::splat(x[part]), weights, sum);
  }
  static void store(Floats x, Input* target) { simd::store(x, target); }
};

/// Shifted, a code reads as an FP16 of 1/256 its value. `add_scaled` makes up for that.
struct WidenedE4M3 : WidenedFloat16 {
  using Weight = E4M3;

  static Floats weights(const std::byte* step, int row, int part) {
    const simd::Shorts codes = simd::load_sign_extended(step + part * panel_rows + row);
    return simd::widen_float16(codes << 7 & 0xbf80);
  }
};

#if OCTAVO_HAS_BF16_DOT
/// Twice as fast as widening, at the price of rounding x to BF16.
struct BFloat16Math {
  using Weight = BFloat16;
  using Input = BFloat16;
  static constexpr int parts = 1;

  static Floats weights(const std::byte* step, int row, int /*part*/) {
    return simd::load_bytes<Floats>(step + 4 * row);
  }
  static Floats add(const Input* x, int /*part*/, Floats weights, Floats sum) {
    const __m512i pair = _mm512_set1_epi32(simd::load_bytes<std::int32_t>(x));
    return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(weights),
                            reinterpret_cast<__m512bh>(pair));
  }
  static void store(Floats x, Input* target) {
    const __m256bh rounded = _mm512_cvtneps_pbh(x);
    std::memcpy(target, &rounded, sizeof(rounded));
  }
};
#else
struct BFloat16Math : WidenedFloat16 {
  static Floats weights(const std::byte* step, int row, int part) {
    const auto pairs = simd::load_bytes<simd::Words>(step + 4 * row);
    return simd::from_bits(part == 0 ? pairs << 16 : pairs & 0xffff0000);
  }
};
#endif

/// [chunks, the tile's rows, chunk_columns]
template <class Math>
typename Math::Input* packed_tile(const Gemm& gemm, Range rows) {
  return static_cast<typename Math::Input*>(gemm.packed) + rows.begin * gemm.weights.depth();
}

template <class Math>
void pack(const Gemm& gemm, std::int64_t tile) {
  const Range rows = share_of(gemm.rows, gemm.tiles, tile);
  const std::int64_t columns = gemm.weights.shape().columns;
  auto* target = packed_tile<Math>(gemm, rows);
  for (std::int64_t chunk = 0; chunk < columns; chunk += chunk_columns) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      for (std::int64_t column = chunk; column < chunk + chunk_columns; column += lanes) {
        Math::store(simd::load(gemm.x + row * columns + column, columns - column), target);
        target += lanes;
      }
    }
  }
}

/// One tile's share of one panel.
template <class Math>
struct Patch {
  const typename Math::Input* x;
  const std::byte* panel;
  std::int64_t chunks;
  const float* scales;  ///< of e4m3 weights: [groups, panel_rows]
  std::int64_t group_chunks;
  PatchOutput out;
};

/// Adds some chunks of columns to `sums`, for the panel's rows from `first` on.
template <class Math, int Rows, int Vectors>
[[gnu::always_inline]] inline void add_chunks(const Patch<Math>& patch, int first, Range chunks,
                                              Prefetcher& prefetcher,
                                              Floats (&sums)[Rows][Vectors]) {
  const auto* x = patch.x + chunks.begin * Rows * chunk_columns;
  const std::byte* step = patch.panel + chunks.begin * (chunk_columns / 2) * step_bytes<Math>;
  for (std::int64_t left = chunks.size(); left > 0; --left, x += Rows * chunk_columns) {
    OCTAVO_PRAGMA(GCC unroll 1)
    for (int column = 0; column < chunk_columns; column += 2, step += step_bytes<Math>) {
      prefetcher.step<2>();
      OCTAVO_UNROLL
      for (int part = 0; part < Math::parts; ++part) {
        Floats weights[Vectors];
        OCTAVO_UNROLL
        for (int v = 0; v < Vectors; ++v) weights[v] = Math::weights(step, first + v * lanes, part);
        OCTAVO_UNROLL
        for (int r = 0; r < Rows; ++r) {
          OCTAVO_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            sums[r][v] = Math::add(x + r * chunk_columns + column, part, weights[v], sums[r][v]);
          }
        }
      }
    }
  }
}

/// Adds all columns of e4m3 weights: each group is summed apart, and then scaled.
template <class Math, int Rows, int Vectors>
[[gnu::always_inline]] inline void add_scaled(const Patch<Math>& patch, int first,
                                              Prefetcher& prefetcher,
                                              Floats (&sums)[Rows][Vectors]) {
  const float* scales = patch.scales + first;
  for (std::int64_t chunk = 0; chunk < patch.chunks; chunk += patch.group_chunks) {
    Floats group[Rows][Vectors] = {};
    add_chunks(patch, first, {chunk, std::min(chunk + patch.group_chunks, patch.chunks)},
               prefetcher, group);
    OCTAVO_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats scale = simd::load(scales + v * lanes) * 256;
      OCTAVO_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = simd::fma(group[r][v], scale, sums[r][v]);
    }
    scales += panel_rows;
  }
}

/// Computes `Rows` × `Vectors` vectors of output, from the panel's row `first` on.
template <class Math, int Rows, int Vectors>
void multiply_strip(const Patch<Math>& patch, int first, Prefetcher prefetcher) {
  Floats sums[Rows][Vectors] = {};
  if constexpr (std::is_same_v<Math, WidenedE4M3>) {
    add_scaled(patch, first, prefetcher, sums);
  } else {
    add_chunks(patch, first, {0, patch.chunks}, prefetcher, sums);
  }
  store_strip(sums, patch.out, first);
}

template <class Math, int Rows = max_tile_rows>
void multiply_patch(const Patch<Math>& patch, std::int64_t rows, Prefetcher prefetcher) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_patch<Math, Rows - 1>(patch, rows, prefetcher);
  }
  constexpr int vectors = strip_vectors(Rows, panel_rows);
  prefetcher.pace /= panel_rows / (vectors * lanes);
  for (int first = 0; first < panel_rows; first += vectors * lanes) {
    multiply_strip<Math, Rows, vectors>(patch, first, prefetcher);
    prefetcher.next += prefetcher.pace * patch.chunks * (chunk_columns / 2);
  }
}

template <class Math>
void multiply(const Gemm& gemm, Range tiles, Range panels) {
  const PackedMatrix& weights = PackedMatrix::of(gemm.weights);
  // A lone tile streams, and looks a page or two ahead. Several share out the whole next panel.
  const std::int64_t stream_ahead = gemm.rows <= 4 ? 4096 : 8192;
  const std::int64_t ahead = tiles.size() == 1 ? stream_ahead : weights.panel_bytes();
  const std::int64_t pace = ceil_div(step_bytes<Math>, tiles.size());
  const std::int64_t share = weights.panel_bytes() / tiles.size();
  for (std::int64_t panel = panels.begin; panel < panels.end; ++panel) {
    const std::byte* upcoming = weights.panel(gemm.expert, panel) + ahead;
    for (std::int64_t tile = tiles.begin; tile < tiles.end; ++tile, upcoming += share) {
      const Range rows = share_of(gemm.rows, gemm.tiles, tile);
      multiply_patch<Math>({.x = packed_tile<Math>(gemm, rows),
                            .panel = weights.panel(gemm.expert, panel),
                            .chunks = weights.depth() / chunk_columns,
                            .scales = weights.panel_scales(gemm.expert, panel),
                            .group_chunks = weights.group_width() / chunk_columns,
                            .out = output_of(gemm, rows, panel)},
                           rows.size(), {.next = upcoming, .pace = pace});
    }
  }
}

template <class Math>
constexpr LinearKernel linear_kernel = {.max_tile_rows = max_tile_rows,
                                        .packed_bytes = sizeof(typename Math::Input),
                                        .pack = pack<Math>,
                                        .multiply = multiply<Math>};

}  // namespace

constexpr LinearKernels linear_kernels = {.bf16 = linear_kernel<BFloat16Math>,
                                          .f16 = linear_kernel<WidenedFloat16>,
                                          .e4m3 = linear_kernel<WidenedE4M3>};

OCTAVO_SIMD_END
}  // namespace octavo::ops::cpu

OCTAVO_EXPORT_KERNELS(ops::cpu::LinearKernels, ops::cpu::linear_kernels)
