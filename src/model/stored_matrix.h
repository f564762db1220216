#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "model/checkpoint.h"
#include "model/layout.h"

namespace octavo::model {

/// One rank's share of a matrix, as it lies in a checkpoint. Its arguments must outlive it.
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
  /// One section of one expert.
  struct Piece {
    std::size_t tensor;  ///< index into `tensors_`
    const Section* section;
    int expert;     ///< along the tensor's first axis, or 0 if it is not stacked
    int first_row;  ///< of the section, among that expert's rows of the tensor
  };

  /// Copies the share of the columns of `count` consecutive rows of a tensor.
  void read_rows(const FoundTensor& tensor, std::int64_t first, std::int64_t count, DType dtype,
                 std::byte* target) const;
  void require_alike(bool are_alike, const FoundTensor& other) const;

  const Checkpoint& checkpoint_;
  const WeightSpec& spec_;
  const Layout& layout_;
  std::vector<FoundTensor> tensors_;
  std::vector<Piece> pieces_;  ///< [experts, sections]
  DType dtype_;
};

/// One rank's share of a vector that is present.
std::vector<float> read_vector(const Checkpoint& checkpoint, const VectorSpec& spec,
                               const Sections& sections);

}  // namespace octavo::model
