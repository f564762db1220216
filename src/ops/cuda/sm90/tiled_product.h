#pragma once

// Hopper's product for many tokens, which also does what would take another pass over its output.

#include <algorithm>
#include <cstdint>

#include "core/host_device.h"
#include "core/integer.h"
#include "ops/cuda/sm90/factors.h"

namespace octavo::ops::cuda::sm90 {

/// The order in which pairs of blocks take the product's tiles: column by column through a band of
/// tokens that L2 can hold, so that weights are read from memory once for each band.
struct Tiles {
  static constexpr int size = 256;  ///< in tokens, and in rows of weights

  struct Tile {
    int token;
    int column;
    int height;  ///< in tokens
  };

  static Tiles of(const TensorView& x, const TensorView& weights, int multiprocessors) {
    constexpr std::int64_t band_bytes = 16 << 20;
    const std::int64_t rows = ceil_div(x.shape[0], size);
    const std::int64_t bands = ceil_div(rows * size * x.shape[1] * size_of(x.dtype), band_bytes);
    const std::int64_t columns = ceil_div(weights.shape[0], size);
    const int pairs = multiprocessors / 2;
    const auto last_wave = static_cast<int>(rows * columns % pairs);
    return {.rows = static_cast<int>(rows),
            .columns = static_cast<int>(columns),
            .band = static_cast<int>(ceil_div(rows, bands)),
            .pairs = pairs,
            .halved = 2 * last_wave <= pairs ? last_wave : 0,
            .sums = x.shape[0] * weights.shape[0]};
  }

  OCTAVO_HOST_DEVICE int count() const { return rows * columns + halved; }

  /// The product's share of what the pairs could compute in the same time.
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

/// What becomes of the product.
enum class Ending : std::uint8_t {
  store,  ///< out = it
  add,    ///< out += it, rounded to the type of `out`
  gate,   ///< out = silu(gate) × up, where it is [gate, up]
};

/// `out` is 16-bit, and its width a multiple of 8.
void multiply_tiled(const Factors& factors, const Tiles& tiles, Ending ending,
                    const TensorView& out, CUstream_st* stream);

}  // namespace octavo::ops::cuda::sm90
