#pragma once

#include "attention/cuda/params.h"
#include "device/cuda/ptx.cuh"

namespace octavo::attention::cuda {

/// A piece for one KV head, with what its packed rows stand for. Rows count from the piece's first.
struct Task {
  const Params& params;
  Piece piece;
  int kv_head;
  bool has_rest = false;  ///< it is a segment, and its block goes on to the next

  /// This block's task in its team's piece.
  __device__ __forceinline__ static Task of(const Params& params, const Piece& piece) {
    return {params, piece, piece.first_head + static_cast<int>(blockIdx.x)};
  }

  struct Place {
    int token;
    int head;
    bool exists;  ///< in the piece, and in the caller's tensors
  };

  /// Where a row is in q, out and the LSE.
  __device__ __forceinline__ Place place(int row) const {
    const Divisor& group = params.group;
    const int token = piece.first_token + group.quotient(piece.first_row + row);
    return {token, kv_head * group.value() + group.remainder(piece.first_row + row),
            row < piece.rows && token < params.tokens};
  }

  __device__ __forceinline__ int position(int row) const {
    return piece.first_position + params.group.quotient(piece.first_row + row);
  }

  /// The first of the piece's keys whose page may be read.
  __device__ __forceinline__ int first_stored_key() const { return visible(0).begin; }

  /// The piece's keys that a row may see.
  __device__ __forceinline__ KeyRange visible(int row) const {
    const KeyRange keys = params.mask.visible(position(row), piece.keys.end);
    return {max(keys.begin, piece.keys.begin), min(keys.end, piece.keys.end)};
  }

  /// The keys that every one of the rows [first, first + count) sees, with no option to apply.
  template <Scoring Kind>
  __device__ __forceinline__ KeyRange plain_keys(int first, int count) const {
    KeyRange keys = {visible(min(first + count, piece.rows) - 1).begin, visible(first).end};
    if constexpr (Kind == Scoring::general) {
      const ScoreOptions& options = params.scores;
      if (options.soft_cap > 0 || options.alibi_slopes != nullptr) return {};
      if (options.table.data != nullptr) {
        keys.end = min(keys.end, options.table.first_key(piece.first_position));
      }
    }
    return keys;
  }

  /// The keys that at least one of those rows sees.
  __device__ __forceinline__ KeyRange visible_to_any(int first, int count) const {
    if (first >= piece.rows) return {};
    return {visible(first).begin, visible(min(first + count, piece.rows) - 1).end};
  }

  /// The task for the rows [first, first + count) alone.
  __device__ __forceinline__ Task part(int first, int count) const {
    Task task = *this;
    task.piece.first_row += first;
    task.piece.rows = min(piece.rows - first, count);
    return task;
  }

  __device__ __forceinline__ const std::byte* query(const Place& place, int channel) const {
    const std::int64_t element = params.q.offset(place.token, place.head) + channel;
    return static_cast<const std::byte*>(params.q.data) + element * (params.fp8_queries ? 1 : 2);
  }
};

/// A piece on its way from memory, in one register: lane l holds its word l.
class PendingPiece {
 public:
  __device__ __forceinline__ PendingPiece(const Params& params, int index) {
    if (index != Piece::none && lane_index() < words) {
      word_ = reinterpret_cast<const std::int32_t*>(params.pieces + index)[lane_index()];
    }
  }

  /// Has no rows at the end of a queue.
  __device__ __forceinline__ Piece get() const {
    std::int32_t all[words];
#pragma unroll
    for (int i = 0; i < words; ++i) all[i] = __shfl_sync(all_lanes, word_, i);
    return bits_as<Piece>(all);
  }

 private:
  static constexpr int words = sizeof(Piece) / sizeof(std::int32_t);
  std::int32_t word_ = 0;
};

/// The first piece of one of this block's queues. The grid is (team members, teams).
__device__ __forceinline__ PendingPiece open_queue(const Params& params, int queue) {
  const unsigned team = blockIdx.y * params.team_stride % gridDim.y;
  return {params, static_cast<int>(queue * gridDim.y + team)};
}

/// Calls `work` with each task of a queue, and meanwhile loads the next.
template <class Work>
__device__ __forceinline__ void for_each_task(const Params& params, PendingPiece next, Work work) {
  while (true) {
    const Piece piece = next.get();
    if (piece.rows == 0) return;
    next = PendingPiece(params, piece.next);
    work(Task::of(params, piece));
  }
}

}  // namespace octavo::attention::cuda
