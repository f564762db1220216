#pragma once

// A GPU's plan: which thread block computes which rows against which keys.
//
// The query heads that share a KV head are packed into rows: row r of a request is head
// r % group of token r / group. Every KV head has the same work, so blocks come in *teams*, whose
// members take neighbouring KV heads through the same pieces. They read the same pages at the same
// time, which keeps the reads of an NHD cache together in memory.
//
// A team has some queues of narrow pieces, which its warpgroups walk side by side, and then one
// queue of wide pieces. Team t's queue q starts at piece q × teams + t.

#include <cstdint>

#include "attention/mask.h"
#include "core/integer.h"

namespace octavo::attention {

/// A tile's place in a cascade: none, a run of requests, or a request's own keys after some runs.
class Level {
 public:
  static constexpr int most = 3;  ///< runs above one request

  constexpr Level() = default;
  OCTAVO_HOST_DEVICE static constexpr Level of_run(int runs_above) { return Level(runs_above + 1); }
  OCTAVO_HOST_DEVICE static constexpr Level of_own_keys(int runs) { return Level(-runs); }

  OCTAVO_HOST_DEVICE constexpr bool is_cascaded() const { return code_ != 0; }
  OCTAVO_HOST_DEVICE constexpr bool is_run() const { return code_ > 0; }
  /// Above a request's own keys.
  OCTAVO_HOST_DEVICE constexpr int runs() const { return -code_; }
  /// Among a row's results. That of its own keys is the first.
  OCTAVO_HOST_DEVICE constexpr int index() const { return is_run() ? code_ : 0; }

 private:
  OCTAVO_HOST_DEVICE explicit constexpr Level(int code) : code_(static_cast<std::int8_t>(code)) {}

  std::int8_t code_ = 0;
};

/// A tile, or one split of a tile.
struct alignas(16) Piece {
  static constexpr std::int32_t none = -1;
  static constexpr std::int16_t folded = 0;  ///< in place of `splits`: see segments.cuh

  /// The request's, in device memory: in the caller's table, or in the copy of a host batch.
  const std::int32_t* page_ids = nullptr;
  std::int32_t first_token = 0;     ///< the request's first row of q
  std::int32_t first_position = 0;  ///< where that token stands among the request's keys
  std::int32_t first_head = 0;      ///< the KV head of the team's first member
  std::int32_t first_row = 0;       ///< among the request's packed rows
  std::int32_t rows = 0;            ///< 0 at the start of an empty queue
  KeyRange keys = {};
  std::int32_t next = none;  ///< in the queue
  std::uint8_t depth = 0;    ///< steps that up to 16 rows keep in flight: a power of two
  Level level = {};

  // A tile's splits keep their results in consecutive partials of the workspace.
  std::int16_t splits = 1;
  std::int16_t first_partial = 0;
  std::int16_t partial = 0;
};

/// What one kind of tile costs, in nanoseconds of whoever walks its queue.
struct TileCost {
  int rows = 0;       ///< the most that a tile holds
  int key_step = 0;   ///< keys are taken, and split, this many at a time
  float step = 0;     ///< for each of those steps
  float start = 0;    ///< for each piece: its first loads and its results
  float partial = 0;  ///< for each split: writing its result, and reading it for the merge
  /// The share of that by which one more split lengthens its tile's merge.
  float serial_share = 1;

  OCTAVO_HOST_DEVICE int steps_of(const Piece& piece) const {
    return ceil_div(piece.keys.size(), key_step);
  }
};

/// With batch invariance, the multiples of this are the only places where keys are cut.
constexpr int segment_keys = 4096;
/// What a team needs to fold a tile's segments as it goes.
constexpr int folding_partials = 3;

/// Each boundary between two queues can cut one tile, which leaves a split on either side.
constexpr int max_partials(int queues) { return 2 * (queues - 1); }

}  // namespace octavo::attention
