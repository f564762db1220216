#pragma once

// Weights repacked at load, so that a lane's plain read holds its part of the tensor cores' A
// operand. `mma.sync` and `wgmma` lay that out alike.
//
// A *strip* is 16 rows: eight *lines* on each of two *sides*. Side 0 lies in the matrix's first
// half and side 1 in its second, so a lane of a gated GEMM has a channel's gate and its up. A strip
// is a run of *tiles* of 64 columns, and its scales are a run of *records*, one for each *span* of
// columns. Apart from those, each row has a float32 factor.

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "core/integer.h"
#include "octavo/tensor.h"

namespace octavo::ops::cuda::packed {

/// codecs.cuh has each one's bits and record.
enum class Codec : std::uint8_t { wide, e4m3, int4, int8, e2m1 };

constexpr int strip_lines = 8;
constexpr int strip_rows = 2 * strip_lines;
constexpr int tile_columns = 64;
constexpr int fragment_columns = 16;  ///< of one tensor-core instruction, and of the shortest span
constexpr int tile_fragments = tile_columns / fragment_columns;
constexpr int tile_pairs = 2 * tile_fragments;  ///< of neighbouring columns, in a lane's side
constexpr int whole_row_shift = 30;

OCTAVO_HOST_DEVICE constexpr int bits_of(Codec codec) {
  if (codec == Codec::wide) return 16;
  return codec == Codec::e4m3 || codec == Codec::int8 ? 8 : 4;
}

OCTAVO_HOST_DEVICE constexpr int tile_bytes(Codec codec) {
  return strip_rows * tile_columns * bits_of(codec) / 8;
}

/// A record has a scale for each of the strip's rows, in the order [line, side], and then perhaps a
/// byte for each one's zero point.
OCTAVO_HOST_DEVICE constexpr int scale_bytes(Codec codec) {
  if (codec == Codec::wide) return 0;
  if (codec == Codec::e4m3) return 4;
  return codec == Codec::e2m1 ? 1 : 2;
}

OCTAVO_HOST_DEVICE constexpr int record_bytes_of(Codec codec, bool has_zero_points) {
  return strip_rows * (scale_bytes(codec) + (has_zero_points ? 1 : 0));
}

/// Where in a tile one of a lane's words lies. Lane l has line l / 4. A warp's reads are dense.
OCTAVO_HOST_DEVICE constexpr int word_offset(Codec codec, int side, int lane, int word) {
  const int read_bytes = bits_of(codec) == 4 ? 8 : 16;
  return side * tile_bytes(codec) / 2 + word / 4 * 512 + lane * read_bytes + word % 4 * 4;
}

/// The first column, within the tile, of one of a lane's pairs. Its words hold them in order.
OCTAVO_HOST_DEVICE constexpr int pair_column(int lane, int pair) { return 8 * pair + lane % 4 * 2; }

/// In a 16-bit number, the lowest of the three bits that take an FP4 magnitude.
OCTAVO_HOST_DEVICE constexpr int e2m1_bit(DType math) { return math == DType::f16 ? 9 : 6; }

/// How far left the parts of an FP4 code have to move to get to their places in a 16-bit number.
struct E2m1Shifts {
  int sign;
  int high;  ///< the magnitude's top bit
  int low;   ///< and its other two
};

/// For the `index`-th of the four codes that share half a word. As many as can lie ready-made.
OCTAVO_HOST_DEVICE constexpr E2m1Shifts e2m1_shifts(DType math, int index) {
  if (math == DType::f16) {
    if (index < 2) return {3 * index, 3 * index, 3 * index};
    return {index - 1, 3 * index, 3 * index};
  }
  return index < 3 ? E2m1Shifts{3 * index, 3 * index, 3 * index} : E2m1Shifts{1, -5, -4};
}

struct Place {
  int strip;
  int line;
  int side;
};

/// Of one matrix. Those of a stack follow one another.
struct Layout {
  static Layout of(Codec codec, bool has_zero_points, int rows, int columns, int span_shift) {
    const int record_bytes = record_bytes_of(codec, has_zero_points);
    return {.codec = codec,
            .has_zero_points = has_zero_points,
            .half = round_up(ceil_div(rows, 2), 2 * strip_lines),
            .columns = columns,
            .span_shift = span_shift,
            .record_bytes = record_bytes,
            .strip_code_bytes = ceil_div(columns, tile_columns) * tile_bytes(codec),
            .strip_record_bytes = (((columns - 1) >> span_shift) + 1) * record_bytes};
  }

  OCTAVO_HOST_DEVICE int strips() const { return half / strip_lines; }
  OCTAVO_HOST_DEVICE int tiles() const { return ceil_div(columns, tile_columns); }
  OCTAVO_HOST_DEVICE int spans() const { return ((columns - 1) >> span_shift) + 1; }

  /// Two neighbouring strips take turns, so a lane that has both has neighbouring outputs.
  OCTAVO_HOST_DEVICE int row_at(Place place) const {
    return place.side * half + place.strip / 2 * 2 * strip_lines + 2 * place.line + place.strip % 2;
  }

  OCTAVO_HOST_DEVICE Place place_of(int row) const {
    const int side = row < half ? 0 : 1;
    const int within = row - side * half;
    return {within / (2 * strip_lines) * 2 + within % 2, within / 2 % strip_lines, side};
  }

  Codec codec = Codec::wide;
  bool has_zero_points = false;
  int half = 0;        ///< rows, with padding
  int columns = 0;     ///< of the input, once it is gathered
  int span_shift = 0;  ///< a span has 2^this columns
  int record_bytes = 0;
  int strip_code_bytes = 0;
  int strip_record_bytes = 0;
};

/// A table on the device with a row for each expert, or one for all.
struct ExpertTable {
  const std::int32_t* entries = nullptr;
  int stride = 0;

  OCTAVO_HOST_DEVICE const std::int32_t* of(int expert) const {
    return entries + std::int64_t{expert} * stride;
  }
};

/// Padding is zeros.
struct Stack {
  Layout layout = {};
  std::byte* codes = nullptr;    ///< [experts, strips, tiles, tile bytes]
  std::byte* records = nullptr;  ///< [experts, strips, spans, record bytes]
  float* factors = nullptr;      ///< [experts, strips, lines, sides]
  /// Optional: for each column, the input's column that it multiplies, or -1 for none.
  ExpertTable inputs = {};

  OCTAVO_HOST_DEVICE std::int64_t stacked_strip(int expert, int strip) const {
    return std::int64_t{expert} * layout.strips() + strip;
  }
};

}  // namespace octavo::ops::cuda::packed
