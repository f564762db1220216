#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "model/grid.h"
#include "model/stored_rows.h"

namespace octavo::model {

/// One rank's share of a wide or FP8 matrix, as it lies in a checkpoint. Its arguments must outlive
/// it.
class StoredMatrix {
 public:
  /// Checks the tensors' types and shapes, and reads nothing.
  StoredMatrix(const Checkpoint& checkpoint, const WeightSpec& spec, const Layout& layout);

  /// e4m3, or a type that holds all of the values exactly.
  DType dtype() const { return dtype_; }
  /// Reads and checks the scales of an e4m3 matrix. Fused tensors keep their own. They have one
  /// input, so its scale is the largest of theirs.
  ops::WeightFormat fp8_format() const;
  /// As `ops::RowSource::read`, to `dtype`, which is e4m3 only if the matrix is. Refuses NaN codes.
  void read(std::int64_t first, std::int64_t count, DType dtype, void* target) const;

 private:
  void read_run(const StoredRows::Run& run, DType dtype, std::byte* target) const;

  const Checkpoint& checkpoint_;
  const WeightSpec& spec_;
  const Layout& layout_;
  StoredRows rows_;
  std::vector<Grid> tensors_;
  DType dtype_;
};

/// One rank's share of a vector that is present, or of each in a `stack` of so many. With `taps`,
/// it is a convolution that is stored as [rows, 1, taps], and comes as [taps, the share].
std::vector<float> read_vector(const Checkpoint& checkpoint, const VectorSpec& spec,
                               const Sections& sections, int stack = 0, int taps = 0);

}  // namespace octavo::model
