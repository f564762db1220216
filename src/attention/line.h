#pragma once

// Tiles laid end to end by their cost. Each queue takes one stretch of that line, and a cut inside
// a tile makes splits.

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/planner_model.h"

namespace octavo::attention {

/// The first index in [begin, end) that `is_past`, or `end`. All later ones are past too.
template <class Predicate>
OCTAVO_HOST_DEVICE int first_where(int begin, int end, Predicate is_past) {
  while (begin < end) {
    const int middle = begin + (end - begin) / 2;
    if (is_past(middle)) {
      end = middle;
    } else {
      begin = middle + 1;
    }
  }
  return begin;
}

/// The queues that share one kind of tile. They fill `width` neighbouring teams, a queue of each
/// before the next of any.
struct Queues {
  int count = 0;
  int width = 0;
  int first_piece = 0;
  int teams = 0;    ///< in the whole grid
  int late = 0;     ///< this many, the last ones, start after other work
  float delay = 0;  ///< which takes this long
  float spare = 0;  ///< the share of them that can stay idle at no cost

  OCTAVO_HOST_DEVICE int head_of(int queue) const {
    return first_piece + queue / width * teams + queue % width;
  }
  OCTAVO_HOST_DEVICE int early() const { return count - late; }
  OCTAVO_HOST_DEVICE float start_of(int queue) const { return queue < early() ? 0 : delay; }

  /// What each queue that starts at once must do, so that all finish `work` together. If that
  /// would leave the late ones less than `least`, only some of them work.
  OCTAVO_HOST_DEVICE double share_of(double work, double least = 0) const {
    const double share = (work + static_cast<double>(late) * delay) / count;
    return share < delay + least && early() > 0 ? std::min(work / early(), delay + least) : share;
  }

  /// Where on the line a queue starts if each before it does its `share`, but no less than `least`.
  OCTAVO_HOST_DEVICE double mark_of(int queue, double share, double least) const {
    const int prompt = std::min(queue, early());
    return prompt * std::max(share, least) + (queue - prompt) * std::max(share - delay, least);
  }
};

/// A place on the line: before one of a tile's steps.
struct Cut {
  int tile = 0;
  int step = 0;
};

/// The tiles of one kind, once for each round.
struct Line {
  TileCost cost = {};
  Survey round = {};
  int rounds = 0;
  const std::int64_t* steps_before = nullptr;  ///< [round.tiles + 1]

  OCTAVO_HOST_DEVICE int tiles() const { return round.tiles * rounds; }
  OCTAVO_HOST_DEVICE double length() const { return round_length() * rounds; }

  /// Of a tile of the first round.
  OCTAVO_HOST_DEVICE int steps_of(int tile) const {
    return static_cast<int>(steps_before[tile + 1] - steps_before[tile]);
  }

  OCTAVO_HOST_DEVICE double position_of(int tile) const {
    const int laps = tile / round.tiles;
    return laps * round_length() + position_in_round(tile % round.tiles);
  }

  /// The tile that covers a position.
  OCTAVO_HOST_DEVICE int tile_at(double position) const {
    const int laps = static_cast<int>(std::min<double>(position / round_length(), rounds - 1));
    const double rest = position - laps * round_length();
    const auto is_past = [&](int tile) { return position_in_round(tile) > rest; };
    return laps * round.tiles + first_where(1, round.tiles, is_past) - 1;
  }

  /// The fewest steps that a split should take. n splits take longest / n + n × merge, so more
  /// of them would only lengthen the merge.
  OCTAVO_HOST_DEVICE int least_steps() const {
    const float merge = cost.partial * cost.serial_share;
    const float best = std::sqrt(static_cast<float>(round.longest) * merge / cost.step);
    return std::max(static_cast<int>(std::round(best)), 1);
  }

 private:
  OCTAVO_HOST_DEVICE double length_of(std::int64_t steps, int tiles) const {
    return static_cast<double>(steps) * cost.step + static_cast<double>(tiles) * cost.start;
  }
  OCTAVO_HOST_DEVICE double round_length() const { return length_of(round.steps, round.tiles); }
  OCTAVO_HOST_DEVICE double position_in_round(int tile) const {
    return length_of(steps_before[tile], tile);
  }
};

}  // namespace octavo::attention
