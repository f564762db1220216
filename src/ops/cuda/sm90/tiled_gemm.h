#pragma once

// Hopper's GEMM for many tokens, which also does what would take another pass over its output.

#include <algorithm>
#include <cstdint>

#include "core/host_device.h"
#include "core/integer.h"
#include "ops/cuda/gemm.h"
#include "ops/ops.h"

namespace octavo::ops::cuda::sm90 {

/// The order in which pairs of blocks take a GEMM's tiles: column by column through a band of
/// tokens that L2 can hold, so that weights are read from memory once for each band. With
/// experts, the groups take the place of the rows of tiles.
struct Tiles {
  static constexpr int size = 256;  ///< in tokens, and in rows of weights

  struct Tile {
    int token;
    int column;
    int height;  ///< in tokens
  };

  static Tiles of(const Gemm& gemm, int multiprocessors) {
    const TensorView& x = gemm.x.elements;
    constexpr std::int64_t band_bytes = 16 << 20;
    const std::int64_t rows = ceil_div(x.shape[0], size);
    const std::int64_t bands = ceil_div(rows * size * x.shape[1] * size_of(x.dtype), band_bytes);
    const std::int64_t columns = ceil_div(gemm.weights.outputs, size);
    const int pairs = multiprocessors / 2;
    const auto last_wave = static_cast<int>(rows * columns % pairs);
    return {.rows = static_cast<int>(rows),
            .columns = static_cast<int>(columns),
            .band = static_cast<int>(ceil_div(rows, bands)),
            .pairs = pairs,
            .halved = 2 * last_wave <= pairs ? last_wave : 0,
            .sums = x.shape[0] * gemm.weights.outputs};
  }

  OCTAVO_HOST_DEVICE int count() const { return rows * columns + halved; }

  /// The GEMM's share of what the pairs could compute in the same time.
  double filling() const {
    const int idle = halved > 0 ? pairs / 2 : 0;
    return static_cast<double>(sums) / (round_up(count(), pairs) - idle) / (size * size);
  }

  OCTAVO_HOST_DEVICE Tile operator[](int index) const {
    const int wholes = rows * columns - halved;
    if (index < wholes) return whole(index);
    const Tile tile = whole((index + wholes) / 2);
    return {tile.token + (index - wholes) % 2 * (size / 2), tile.column, size / 2};
  }

  OCTAVO_HOST_DEVICE Tile whole(int index) const {
    const int top = index / (band * columns) * band;
    const int height = std::min(band, rows - top);
    const int within = index - top * columns;
    return {(top + within % height) * size, within / height * size, size};
  }

  int rows;
  int columns;
  int band;  ///< in rows
  int pairs;
  int halved;  ///< the last tiles, which would leave half of the pairs idle if they were whole
  std::int64_t sums;
};

/// Whether the up rows start where a kernel can: with block scales, on a block's edge.
inline bool has_whole_halves(const Weights& gate_up) {
  return gate_up.outputs / 2 % (gate_up.method == Method::block_scaled ? group_columns : 8) == 0;
}

enum class EpilogueKind : std::uint8_t {
  store,  ///< out = the GEMM
  add,    ///< out += it, rounded to the type of `out`
  gate,   ///< out = activation(gate) × up, where it is [gate, up]
};

struct TiledEpilogue {
  EpilogueKind kind = EpilogueKind::store;
  Activation activation = Activation::silu;
  /// 16-bit, or for a gate also rounded with a fixed scale or by group. Its rows are a multiple of
  /// 16 bytes long.
  Operand out = {};
};

void multiply_tiled(const Gemm& gemm, const Tiles& tiles, const TiledEpilogue& epilogue,
                    CUstream_st* stream);

}  // namespace octavo::ops::cuda::sm90
