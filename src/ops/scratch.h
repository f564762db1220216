#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ops/activations.h"

namespace octavo::ops {

/// The bytes that some ops take from a `Scratch`, at most.
struct ScratchNeed {
  std::size_t kept = 0;
  std::size_t temporary = 0;

  static ScratchNeed of_tensor(DType dtype, std::int64_t rows, std::int64_t width);
  static ScratchNeed of_operand(InputFormat format, DType plain, std::int64_t rows,
                                std::int64_t width);

  /// Of one and then the other.
  friend ScratchNeed operator+(ScratchNeed a, ScratchNeed b) {
    return {a.kept + b.kept, std::max(a.temporary, b.temporary)};
  }
  /// Of one or the other.
  friend ScratchNeed operator|(ScratchNeed a, ScratchNeed b) {
    return {std::max(a.kept, b.kept), std::max(a.temporary, b.temporary)};
  }
};

/// A view of the caller's device memory, from which ops take room for what they return. The same
/// calls after a `clear` get the same addresses, so they can be captured in a graph.
class Scratch {
 public:
  /// `plain` is the type of activations. `kept` and `temporary` have the bytes that `room` names,
  /// and several scratches of one stream may share `temporary`.
  Scratch(Device device, DType plain, void* kept, void* temporary, ScratchNeed room);

  /// Ends the life of all that was taken, in the stream's order.
  void clear() { used_ = 0; }

  // Each gives uninitialised memory, and throws `Error` if there is too little.

  /// [rows, width], with room for a multiple of `row_multiple` rows.
  TensorView tensor(DType dtype, std::int64_t rows, std::int64_t width);
  TensorView plain(std::int64_t rows, std::int64_t width) { return tensor(plain_, rows, width); }
  Operand operand(InputFormat format, std::int64_t rows, std::int64_t width);
  /// Only lasts for the op that asks, which can hold one at a time.
  TensorView temporary(DType dtype, std::int64_t rows, std::int64_t width) const;

 private:
  Device device_;
  DType plain_;
  std::byte* kept_;
  void* temporary_;
  ScratchNeed room_;
  std::size_t used_ = 0;
};

}  // namespace octavo::ops
