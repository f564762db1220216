#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "model/grid.h"
#include "model/spec.h"

namespace octavo::model {

/// One stored matrix of narrow weights, or a stack of them, with the tensors that go with it. This
/// is all that knows a `CodeLayout`: whatever that is, each slab has a row for each of `rows`.
class PackedTensor {
 public:
  /// Checks the types and shapes, and reads nothing. `stack` is as in `Grid`.
  PackedTensor(const Checkpoint& checkpoint, const MatrixNames& names, const Packing& packing,
               int stack, int rows, int columns);

  const std::string& name() const { return codes_.tensor().name(); }
  ops::ScaleType scale_type() const { return scale_type_; }

  /// All columns' codes, as `ops::NarrowRow` has them.
  Slab codes(int expert, Range rows) const;
  /// [rows, groups]. Refuses one that is not finite.
  Slab scales(int expert, Range rows) const;
  /// [rows, groups] bytes, if they are stored. Refuses those that the packing should not have.
  std::optional<Slab> zero_points(int expert, Range rows) const;
  /// What multiplies all of an expert's weights.
  float factor(int expert) const { return factors_[factors_.size() == 1 ? 0 : expert]; }
  /// The group of each column.
  std::vector<std::int32_t> column_groups(int expert) const;

 private:
  /// One byte for each code, from words that each hold codes of several rows.
  Slab split_words(const Grid& words, int expert, Range rows, bool is_less_one) const;

  Packing packing_;
  int columns_;
  int groups_;
  Grid codes_;
  Grid scales_;
  ops::ScaleType scale_type_;
  std::optional<Grid> zero_points_;
  std::optional<Grid> column_groups_;
  std::vector<float> factors_ = {1};
};

}  // namespace octavo::model
