#pragma once

// How a checkpoint stores a matrix of narrow weights.

#include <cstdint>

#include "ops/narrow.h"

namespace octavo::model {

/// How codes fill a tensor. A word is an int32 of n codes, the first in its lowest bits. A stack of
/// experts has one more axis in front of each shape.
enum class CodeLayout : std::uint8_t {
  /// Words [rows, columns / n]. Scales are [rows, groups], and zero points words [rows / n,
  /// groups].
  row_words,
  row_bytes,   ///< the same, but the codes are uint8 [rows, bytes of a row]
  row_blocks,  ///< or uint8 [rows, groups, bytes of a group]
  /// Words [columns / n, rows]. Scales are [groups, rows], and zero points words [groups, rows /
  /// n].
  column_words,
  /// The same, but the codes are words [columns, rows / 8]. These words, and those of zero points,
  /// hold 4-bit codes of the rows 0, 2, 4, 6, 1, 3, 5 and 7.
  shuffled_words,
};

/// What one number for a whole matrix does to its weights.
enum class Factor : std::uint8_t { none, multiplies, divides };

struct Packing {
  ops::Code code = ops::Code::int4;
  CodeLayout layout = CodeLayout::row_words;
  int group_columns = 0;  ///< that share a scale, or 0 for a whole row
  /// Any of the three wide types stands for all: the stored one is kept.
  ops::ScaleType scale_type = ops::ScaleType::f16;
  bool has_zero_points = false;  ///< if not, any that are stored must be the middle code
  /// 1 was taken from each zero point of a word at once, so that a 0 borrowed from the next.
  bool zero_points_less_one = false;
  Factor factor = Factor::none;
  bool is_reordered = false;  ///< for random weights: a group's columns are not neighbours

  bool operator==(const Packing&) const = default;
  int group_width(int columns) const { return group_columns > 0 ? group_columns : columns; }
  /// It has no groups yet.
  ops::NarrowFormat format() const {
    return {.code = code,
            .scale_type = scale_type,
            .has_zero_points = has_zero_points,
            .has_factor = factor != Factor::none};
  }
};

}  // namespace octavo::model
