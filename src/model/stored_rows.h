#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "model/checkpoint.h"
#include "model/layout.h"

namespace octavo::model {

/// In which of a weight's tensors, and where, each row of one rank's share lies. The layout must
/// outlive it.
class StoredRows {
 public:
  /// One section of one expert.
  struct Piece {
    std::size_t tensor;  ///< index into the spec's
    const Section* section;
    int expert;     ///< along the tensor's first axis, or 0 if it is not stacked
    int first_row;  ///< of the section, among that expert's rows of the tensor
    int turn;       ///< the section's rows that lie together: all, unless it is interleaved
    int stride;     ///< from one turn to the next

    /// Where a row of the section's share lies.
    int stored_row(int row) const {
      const int own = section->stored_row(row);
      return first_row + own / turn * stride + own % turn;
    }
    /// Whether each of the section's turns begins on a multiple of so many rows, in both orders.
    bool is_aligned_to(int rows) const {
      return first_row % rows == 0 &&
             (turn == section->rows || (turn % rows == 0 && stride % rows == 0));
    }
  };

  /// Consecutive rows of one piece's share.
  struct Run {
    const Piece& piece;
    std::int64_t first;  ///< among the stacked rows of the rank's matrix
    Range span;          ///< the stored rows among which they lie
    /// Where each lies in the span.
    std::vector<int> places;

    bool is_whole_span() const;
  };

  StoredRows(const WeightSpec& spec, const Layout& layout);

  int rows_of(std::size_t tensor) const { return rows_[tensor % rows_.size()]; }
  /// The experts in each tensor, or 0 if they are not stacked.
  int stack() const { return stack_; }
  /// [experts, sections]
  const std::vector<Piece>& pieces() const { return pieces_; }
  /// What makes up `count` of the stacked rows, from `first` on.
  std::vector<Run> runs(std::int64_t first, std::int64_t count) const;

 private:
  const Layout& layout_;
  int stack_;
  std::vector<int> rows_;
  std::vector<Piece> pieces_;
};

/// Refuses two tensors of one GEMM unless they `are_alike`.
void require_alike(bool are_alike, const std::string& one, const std::string& other);

}  // namespace octavo::model
