#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "model/packed_tensor.h"
#include "model/stored_rows.h"

namespace octavo::model {

/// One rank's share of a matrix that has a `Packing`. The checkpoint and the layout must outlive
/// it.
class StoredNarrowMatrix {
 public:
  /// Checks the tensors' types and shapes, and reads only their factors and their columns' groups.
  StoredNarrowMatrix(const Checkpoint& checkpoint, const WeightSpec& spec, const Layout& layout);

  const ops::NarrowFormat& format() const { return format_; }
  /// As `ops::RowSource::read`.
  void read(std::int64_t first, std::int64_t count, void* target) const;

 private:
  void find_groups(int group_width);
  /// The share of one stored row's codes, in the order of its groups.
  void copy_codes(const std::byte* stored, const ops::ColumnGroups& groups,
                  std::byte* target) const;

  const Layout& layout_;
  StoredRows rows_;
  std::vector<PackedTensor> tensors_;
  ops::NarrowFormat format_;
  int first_group_ = 0;  ///< the stored group that is the share's first
};

}  // namespace octavo::model
