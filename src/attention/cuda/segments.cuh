#pragma once

// With `Params::has_segments`, a wide tile's keys are cut at fixed places into *segments*. Each has
// a softmax of its own, and their results are folded from the first to the last. So a row's bits
// are the same whether one block takes all its segments in turn, or each is a split.

#include <utility>

#include "attention/cuda/task.cuh"

namespace octavo::attention::cuda {

/// Walks a queue of wide pieces, a segment at a time. Registers are short while a segment is
/// computed, so all that is needed afterwards stays in a `PendingPiece`.
template <Scoring Kind>
class SegmentQueue {
 public:
  __device__ __forceinline__ SegmentQueue(const Params& params, PendingPiece first)
      : params_(params), planned_(first), next_(first), segment_(first_segment(first.get())) {}

  /// Has no rows at the queue's end.
  __device__ __forceinline__ const Piece& segment() const { return segment_; }
  /// Starts to load the next piece.
  __device__ __forceinline__ void look_ahead() { next_ = PendingPiece(params_, segment_.next); }

  /// The segment's task, with the place that its results go to.
  __device__ __forceinline__ Task for_delivery() const {
    Task task = Task::of(params_, planned_.get());
    if (!has_segments()) return task;
    const KeyRange whole = std::exchange(task.piece.keys, segment_.keys);
    const bool is_first = segment_.keys.begin == whole.begin;
    task.has_rest = segment_.keys.end < whole.end;
    if (is_first && !task.has_rest) return task;
    // The first two of the team's partials take turns at the fold so far.
    const int first = folding_partials * static_cast<int>(blockIdx.y);
    task.piece.splits = Piece::folded;
    task.piece.first_partial = static_cast<std::int16_t>(first);
    task.piece.partial =
        static_cast<std::int16_t>(first + (is_first ? whole.begin / segment_keys % 2 : 2));
    return task;
  }

  /// Must follow `look_ahead`.
  __device__ __forceinline__ void advance() {
    const int reached = segment_.keys.end;
    const bool has_rest = has_segments() && reached < planned_.get().keys.end;
    if (!has_rest) planned_ = next_;
    Piece piece = planned_.get();
    if (has_rest) piece.keys.begin = reached;
    segment_ = first_segment(piece);
  }

 private:
  __device__ __forceinline__ bool has_segments() const {
    return Kind == Scoring::general && params_.has_segments;
  }

  __device__ __forceinline__ Piece first_segment(Piece piece) const {
    const int end = (piece.keys.begin / segment_keys + 1) * segment_keys;
    if (has_segments()) piece.keys.end = min(piece.keys.end, end);
    return piece;
  }

  const Params& params_;
  PendingPiece planned_;  ///< the whole of the segment's piece
  PendingPiece next_;
  Piece segment_;
};

}  // namespace octavo::attention::cuda
