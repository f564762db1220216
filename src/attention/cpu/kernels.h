#pragma once

// What the CPU back end asks of its kernels, which are compiled once for each instruction set.

#include <cstdint>

#include "attention/backend.h"
#include "attention/mask.h"
#include "core/integer.h"
#include "device/cpu/aligned_buffer.h"
#include "device/cpu/isa.h"

namespace octavo::attention::cpu {

// A row sums its keys in order within a span, its spans in order within a segment, and then its
// segments in order. Both are cut at fixed key positions, so nothing else can change a row's bits.
constexpr int span_keys = 64;
constexpr int segment_keys = 8 * span_keys;

/// Up to here a tile is bound by reading and widening its keys, and beyond by arithmetic.
constexpr int narrow_rows = 8;
constexpr int max_tile_rows = 96;

/// Query rows of one request that share a KV head. A request's rows are numbered
/// token × group + head within the group.
struct Tile {
  int kv_head = 0;
  int group = 0;  ///< query heads for each KV head
  int first_row = 0;
  int rows = 0;
  int first_token = 0;     ///< the request's, in `q`
  int first_position = 0;  ///< of that token among the keys
  int kv_length = 0;
  Mask mask = {};
  float soft_cap = 0;
  const float* alibi_slopes = nullptr;  ///< of every query head, or null
  const std::int32_t* pages = nullptr;  ///< the request's

  int token(int row) const { return first_token + (first_row + row) / group; }
  int head(int row) const { return kv_head * group + (first_row + row) % group; }
  int position(int row) const { return first_position + (first_row + row) / group; }
  /// Before any custom mask.
  KeyRange visible(int row) const { return mask.visible(position(row), kv_length); }
  /// Each of these is seen by some row, and no other key is.
  KeyRange keys() const { return {visible(0).begin, visible(rows - 1).end}; }
  int first_segment() const { return keys().begin / segment_keys; }
  int segments() const {
    return keys().size() == 0 ? 0 : ceil_div(keys().end, segment_keys) - first_segment();
  }
};

/// The floats that a head takes up in working memory.
constexpr int padded_dim(int head_dim) { return round_up(head_dim, device::cache_line_floats); }

/// The floats in one row's softmax state: its weighted values, then a line for two scalars.
constexpr int state_floats(int head_dim) {
  return padded_dim(head_dim) + device::cache_line_floats;
}

/// One thread's working memory. Its parts start on cache lines.
struct Scratch {
  float* queries;  ///< [rows, padded_dim], scaled so that scores are in base 2
  float*
      widened;  ///< a span's keys [padded_dim, span_keys], then its values [span_keys, padded_dim]
  float* weights;  ///< [rows, span_keys]
  float* segment;  ///< [rows] states, over the current segment
  float* total;    ///< [rows] states, over the segments before it

  Scratch(device::AlignedBuffer& buffer, int head_dim)
      : queries(buffer.as<float>()),
        widened(queries + max_tile_rows * padded_dim(head_dim)),
        weights(widened + span_keys * padded_dim(head_dim)),
        segment(weights + max_tile_rows * span_keys),
        total(segment + max_tile_rows * state_floats(head_dim)) {}

  static std::int64_t floats(int head_dim) {
    return (max_tile_rows + span_keys) * padded_dim(head_dim) +
           max_tile_rows * (span_keys + 2 * state_floats(head_dim));
  }
};

struct TileKernels {
  static constexpr device::Isa widest_isa = device::Isa::avx512;

  /// Writes a tile's output and LSE.
  void (*attend)(const Call& call, const Tile& tile, const Scratch& scratch);
  /// `attend` in two steps. The first writes the rows' states over one of the tile's segments,
  /// counted from its first; the second takes those of all its segments, one after the other.
  void (*attend_segment)(const Call& call, const Tile& tile, int segment, const Scratch& scratch,
                         float* states);
  void (*merge_segments)(const Call& call, const Tile& tile, float* states, const Scratch& scratch);
};

}  // namespace octavo::attention::cpu
