#pragma once

#include <algorithm>
#include <cmath>

#include "attention/work_list.h"
#include "core/integer.h"

namespace octavo::attention {

/// What one kind of tile costs, in nanoseconds of whoever walks its queue.
struct TileCost {
  int rows = 0;       ///< the most that a tile holds
  int key_step = 0;   ///< keys are taken, and split, this many at a time
  float step = 0;     ///< for each of those steps
  float start = 0;    ///< for each piece: its first loads and its results
  float partial = 0;  ///< for each split: writing its result, and reading it for the merge

  OCTAVO_HOST_DEVICE int steps_of(const Piece& piece) const {
    return ceil_div(piece.keys.size(), key_step);
  }
};

/// The queues that share one kind of tile. They fill `width` neighbouring teams, a queue of each
/// before the next of any.
struct Queues {
  int count = 0;
  int width = 0;
  int first_piece = 0;
  int teams = 0;     ///< in the whole grid
  int late = 0;      ///< this many, the last ones, start after other work
  double delay = 0;  ///< which takes this long

  OCTAVO_HOST_DEVICE int head_of(int queue) const {
    return first_piece + queue / width * teams + queue % width;
  }
};

/// Lays tiles end to end and cuts that line into stretches that finish together, one for each
/// queue. A cut inside a tile makes splits.
class Cutter {
 public:
  /// `work` is the cost of all the tiles to come, unsplit, and `longest` that of the longest.
  /// Pieces that do not start a queue go to `pieces[spare]` and on.
  OCTAVO_HOST_DEVICE Cutter(const TileCost& cost, const Queues& queues, bool allow_splits,
                            double work, double longest, Piece* pieces, int spare)
      : cost_(cost),
        queues_(queues),
        allow_splits_(allow_splits),
        // n splits take longest / n + n × partial, which is least when each takes this long.
        least_share_(std::sqrt(longest * cost.partial)),
        remaining_(work),
        pieces_(pieces),
        spare_(spare) {
    open(0);
  }

  OCTAVO_HOST_DEVICE void place(Piece tile) {
    Piece* first = nullptr;
    int splits = 0;
    for (bool done = false; !done;) {
      const int steps = cost_.steps_of(tile);
      const int taken = steps_to_take(steps);
      done = taken == steps;
      if (done || taken > 0) {
        Piece* piece = append(tile);
        if (!done) piece->keys.end = tile.keys.begin += taken * cost_.key_step;
        if (splits++ == 0) first = piece;
        room_ -= cost_.start + taken * cost_.step;
        busy_ += cost_.start + taken * cost_.step;
        end_ = std::max(end_, busy_);
        remaining_ -= taken * cost_.step + (done ? cost_.start : 0);
      }
      if (!done) open(queue_ + 1);
    }
    if (splits > 1) assign_partials(first, splits);
  }

  /// A queue that starts in the middle of a tile does that split last. Then all queues walk the
  /// keys from the start together, and later to the end together, and so share them in L2.
  OCTAVO_HOST_DEVICE void align_walks() {
    for (int queue = 1; queue <= queue_; ++queue) {
      Piece& head = pieces_[queues_.head_of(queue)];
      if (head.partial == head.first_partial || head.next == Piece::none) continue;
      const int moved = head.next;
      const Piece split = head;
      head = pieces_[moved];
      pieces_[moved] = split;
      pieces_[moved].next = Piece::none;
      Piece* last = &head;
      while (last->next != Piece::none) last = &pieces_[last->next];
      last->next = moved;
    }
  }

  OCTAVO_HOST_DEVICE int splits() const { return partials_; }
  /// When the last queue ends, merges aside.
  OCTAVO_HOST_DEVICE double end() const { return end_; }

 private:
  /// Each queue takes its share of what is left, so rounding does not pile up in the last. It
  /// expects every later queue to start a split.
  OCTAVO_HOST_DEVICE void open(int queue) {
    queue_ = queue;
    last_ = nullptr;
    const int left = queues_.count - queue;
    const double restarts = allow_splits_ ? cost_.start * (left - 1.0) : 0;
    const double finish =
        (remaining_ + restarts + std::min(left, queues_.late) * queues_.delay) / left;
    busy_ = left <= queues_.late ? queues_.delay : 0;
    room_ = std::max(finish - busy_, cost_.start + least_share_);
  }

  /// How many of a tile's remaining steps the current queue should do.
  OCTAVO_HOST_DEVICE int steps_to_take(int steps) const {
    const double whole = cost_.start + static_cast<double>(steps) * cost_.step;
    if (queue_ + 1 == queues_.count || whole <= room_ + cost_.partial) return steps;
    const bool idle = last_ == nullptr;
    if (!allow_splits_) return idle || whole <= 2 * room_ ? steps : 0;
    if (!idle && room_ < 2 * cost_.start + cost_.partial) return 0;
    const auto fitting = static_cast<int>(std::lround((room_ - cost_.start) / cost_.step));
    return std::min(std::max(fitting, 1), steps);
  }

  OCTAVO_HOST_DEVICE Piece* append(const Piece& piece) {
    const int index = last_ == nullptr ? queues_.head_of(queue_) : spare_++;
    if (last_ != nullptr) last_->next = index;
    last_ = &pieces_[index];
    *last_ = piece;
    return last_;
  }

  /// After its first, a tile's splits start the queues up to the current one.
  OCTAVO_HOST_DEVICE void assign_partials(Piece* first, int splits) {
    for (int split = 0; split < splits; ++split) {
      Piece& piece = split == 0 ? *first : pieces_[queues_.head_of(queue_ + 1 - splits + split)];
      piece.splits = static_cast<std::int16_t>(splits);
      piece.first_partial = partials_;
      piece.partial = partials_ + split;
    }
    partials_ += splits;
  }

  TileCost cost_;
  Queues queues_;
  bool allow_splits_;
  double least_share_;  ///< below this, more queues would only lengthen a merge
  double remaining_;    ///< the cost of all that is not yet placed
  Piece* pieces_;
  int spare_;
  int partials_ = 0;
  int queue_ = 0;          ///< the one being filled
  Piece* last_ = nullptr;  ///< its last piece so far
  double room_ = 0;        ///< the cost that it may still take
  double busy_ = 0;        ///< when it ends so far
  double end_ = 0;
};

}  // namespace octavo::attention
