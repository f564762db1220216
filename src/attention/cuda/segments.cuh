#pragma once

// With `Params::has_segments`, a wide tile's keys are cut at fixed places into *segments*. Each has
// a softmax of its own, and their results are folded from the first to the last. So a row's bits
// are the same whether one block takes all its segments in turn, or each is a split.

#include "attention/cuda/task.cuh"

namespace octavo::attention::cuda {

/// The task of a piece's first segment.
template <Scoring Kind>
__device__ __forceinline__ Task first_segment(const Params& params, const Piece& piece) {
  Task task = Task::of(params, piece);
  const int index = piece.keys.begin / segment_keys;
  if (Kind == Scoring::plain || !params.has_segments) return task;
  task.has_rest = (index + 1) * segment_keys < piece.keys.end;
  if (task.has_rest) task.piece.keys.end = (index + 1) * segment_keys;
  const bool is_first = piece.splits != Piece::folded;
  if (is_first && !task.has_rest) return task;
  // The first two of the team's partials take turns at the fold so far.
  task.piece.splits = Piece::folded;
  task.piece.first_partial = static_cast<std::int16_t>(folding_partials * blockIdx.y);
  task.piece.partial = task.piece.first_partial + (is_first ? index % 2 : 2);
  return task;
}

/// What is left of a piece after that task, if it `has_rest`.
__device__ __forceinline__ Piece rest_of(Piece piece, const Task& task) {
  piece.keys.begin = task.piece.keys.end;
  piece.splits = Piece::folded;
  return piece;
}

/// As `for_each_task`, with a task for each segment.
template <Scoring Kind, class Work>
__device__ __forceinline__ void for_each_segment(const Params& params, PendingPiece next,
                                                 Work work) {
  for (Piece piece = next.get(); piece.rows > 0;) {
    next = PendingPiece(params, piece.next);
    const Task task = first_segment<Kind>(params, piece);
    work(task);
    piece = task.has_rest ? rest_of(piece, task) : next.get();
  }
}

}  // namespace octavo::attention::cuda
