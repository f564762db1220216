#pragma once

// Cuts a line of tiles between tiles alone, so that none is split.

#include <algorithm>
#include <cmath>

#include "attention/line.h"

namespace octavo::attention {

/// `Threads` is as in planner.h.
template <class Threads>
class Packer {
 public:
  OCTAVO_HOST_DEVICE Packer(const Threads& threads, const Line& line, const Queues& queues,
                            Cut* cuts)
      : threads_(threads), line_(line), queues_(queues), cuts_(cuts) {}

  /// Returns whether every queue ends by `deadline`. The cuts are valid either way.
  OCTAVO_HOST_DEVICE bool cut(double deadline) const {
    const double share = queues_.share_of(line_.length());
    const double end = cut_near_marks(share);
    if (line_.tiles() > most_packed_tiles) return end <= deadline;

    // Each thread tries to pack the tiles within a limit of its own.
    const double slack = std::min(end, deadline) - share;
    const auto try_limit = [&](int i) {
      const auto limit = static_cast<float>(share + slack * (i + 1) / limits);
      return Earliest{pack(limit, nullptr) < queues_.count ? limit : INFINITY};
    };
    const float limit = threads_.sum(limits, try_limit).time;
    if (limit >= static_cast<float>(end)) return end <= deadline;
    threads_.for_each(1, [&](int) {
      for (int queue = pack(limit, cuts_) + 1; queue < queues_.count; ++queue) {
        cuts_[queue] = {line_.tiles()};
      }
    });
    return true;
  }

 private:
  /// `pack` is a serial walk, and gains little when there are many tiles.
  static constexpr int most_packed_tiles = 255;
  static constexpr int limits = 16;

  struct Latest {
    double time = 0;
    OCTAVO_HOST_DEVICE Latest operator+(Latest other) const { return {std::max(time, other.time)}; }
  };

  struct Earliest {
    float time = INFINITY;
    OCTAVO_HOST_DEVICE Earliest operator+(Earliest other) const {
      return {std::min(time, other.time)};
    }
  };

  /// Moves each queue's mark to the nearer end of its tile. Returns when the last queue ends.
  OCTAVO_HOST_DEVICE double cut_near_marks(double share) const {
    threads_.for_each(queues_.count + 1, [&](int queue) {
      const double mark = queues_.mark_of(queue, share, 0);
      const int tile = line_.tile_at(mark);
      const bool is_nearer_end = 2 * mark > line_.position_of(tile) + line_.position_of(tile + 1);
      cuts_[queue] = {queue == queues_.count ? line_.tiles() : tile + (is_nearer_end ? 1 : 0)};
    });
    const auto end_of = [&](int queue) {
      const double work =
          line_.position_of(cuts_[queue + 1].tile) - line_.position_of(cuts_[queue].tile);
      return Latest{work > 0 ? queues_.start_of(queue) + work : 0};
    };
    return threads_.sum(queues_.count, end_of).time;
  }

  /// Fills one queue after another up to `limit`, and notes the cuts unless they are null. Returns
  /// the last queue that it used, or their count if the tiles do not fit.
  OCTAVO_HOST_DEVICE int pack(float limit, Cut* cuts) const {
    const TileCost& cost = line_.cost;
    int queue = 0;
    float busy = queues_.start_of(0);
    for (int lap = 0; lap < line_.rounds; ++lap) {
      for (int tile = 0; tile < line_.round.tiles; ++tile) {
        const float work = cost.start + static_cast<float>(line_.steps_of(tile)) * cost.step;
        busy += work;
        if (busy <= limit) continue;
        busy = queues_.start_of(++queue) + work;
        if (queue == queues_.count || busy > limit) return queues_.count;
        if (cuts != nullptr) cuts[queue] = {lap * line_.round.tiles + tile};
      }
    }
    return queue;
  }

  const Threads& threads_;
  const Line& line_;
  const Queues& queues_;
  Cut* cuts_;
};

}  // namespace octavo::attention
