#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/checkpoint.h"
#include "model/shard.h"

namespace octavo::model {

/// The scales of an e4m3 tensor, [rows, columns] or [experts, rows, columns]. There is one for each
/// matrix, row or block. A stack may also have one in all, or one for each half of an expert's
/// rows.
class StoredScales {
 public:
  /// Reads and checks them, for a rank that takes these `columns` of `weight`.
  StoredScales(const FoundTensor& scales, const FoundTensor& weight, Range columns);

  bool has_blocks() const { return has_blocks_; }
  /// How many a row's share has.
  int groups() const { return groups_.count; }
  std::span<const float> of_row(int expert, int row) const {
    const std::int64_t first = expert * expert_stride_ + row / rows_each_ * row_stride_;
    return std::span(values_).subspan(first + groups_.begin, groups_.count);
  }

 private:
  std::vector<float> values_;
  bool has_blocks_ = false;
  std::int64_t rows_each_ = 1;  ///< that share their scales
  std::int64_t row_stride_ = 1;
  std::int64_t expert_stride_ = 0;
  Range groups_ = {0, 1};
};

/// Of `scales`, which has one number, or one for each expert of a stacked `weight`.
float largest_scale(const FoundTensor& scales, const FoundTensor& weight);

}  // namespace octavo::model
