#pragma once

// Cuts a line of tiles into stretches that finish together, one for each queue. No cut depends on
// another, so all are found at once.

#include <algorithm>
#include <cmath>

#include "attention/packer.h"

namespace octavo::attention {

/// `Threads` is as in planner.h.
template <class Threads>
class Cutter {
 public:
  /// Both arrays hold [queues.count + 1]. The second is scratch.
  OCTAVO_HOST_DEVICE Cutter(const Threads& threads, const Line& line, const Queues& queues,
                            Cut* cuts, int* queues_before)
      : threads_(threads),
        line_(line),
        queues_(queues),
        cuts_(cuts),
        queues_before_(queues_before) {}

  /// Sets each cut to where that queue starts. Tiles stay whole if that ends no later than a
  /// perfect cut and its merge.
  OCTAVO_HOST_DEVICE void cut(bool allow_splits) const {
    const TileCost& cost = line_.cost;
    const double deadline =
        allow_splits ? queues_.share_of(line_.length()) + cost.start + halving * cost.partial
                     : INFINITY;
    const bool may_stay_whole = Survey::of_tile(line_.round.longest).work(cost) <= deadline;
    if (may_stay_whole && Packer(threads_, line_, queues_, cuts_).cut(deadline)) return;
    if (!cut_each_tile_evenly()) cut_anywhere();
  }

  /// Gives each tile a queue, from the first on, so that they spread over the teams.
  OCTAVO_HOST_DEVICE void cut_at_each_tile() const {
    threads_.for_each(queues_.count + 1,
                      [&](int queue) { cuts_[queue] = {std::min(queue, line_.tiles())}; });
  }

 private:
  // In units of `TileCost::partial`.
  static constexpr float halving = 1.5F;  ///< what two splits add to a tile's time
  static constexpr float sliver = 0.75F;  ///< less work than this is not worth a split

  /// With few tiles, each gets queues of its own, so that no queue pays for two starts. Returns
  /// false if that would end later than cutting anywhere, even with the spare queues left idle.
  OCTAVO_HOST_DEVICE bool cut_each_tile_evenly() const {
    const TileCost& cost = line_.cost;
    const int tiles = line_.round.tiles;
    const int room = queues_.early() / line_.rounds;  // queues for each round
    if (tiles > room) return false;
    // Cuts that fall anywhere are rounded to steps, and leave some queues a second piece.
    const double anywhere =
        queues_.share_of(line_.length() - cost.start) + cost.partial + (cost.step + cost.start) / 2;
    const double needed = queues_.count * (1.0 - queues_.spare);
    const double in_fewer = static_cast<double>(line_.round.steps) * line_.rounds / needed;
    const auto most = static_cast<int>(
        std::min<double>(std::max(anywhere / cost.step, in_fewer), line_.round.longest));
    const auto even = static_cast<int>(ceil_div(line_.round.steps, room));
    const int end = std::max(most, line_.least_steps()) + 1;
    const auto count_queues = [&](int steps) {
      const auto splits_of = [&](int t) { return std::max(ceil_div(line_.steps_of(t), steps), 1); };
      return threads_.scan(tiles, splits_of, [&](int tile, int before, int own) {
        if (tile == 0) queues_before_[0] = 0;
        queues_before_[tile + 1] = before + own;
      });
    };
    const int steps = first_where(std::max(even, line_.least_steps()), end,
                                  [&](int tried) { return count_queues(tried) <= room; });
    if (steps >= end) return false;

    const int used = count_queues(steps);
    threads_.for_each(queues_.count + 1, [&](int queue) {
      const int laps = queue / used;
      const int place = queue % used;
      const int tile = first_where(1, tiles, [&](int t) { return queues_before_[t] > place; }) - 1;
      const int splits = queues_before_[tile + 1] - queues_before_[tile];
      const std::int64_t split = place - queues_before_[tile];
      const auto step = static_cast<int>(split * line_.steps_of(tile) / splits);
      cuts_[queue] = laps < line_.rounds ? Cut{laps * tiles + tile, step} : Cut{line_.tiles()};
    });
    return true;
  }

  /// Every queue but the first is expected to start inside a tile, and so to pay for a start.
  OCTAVO_HOST_DEVICE void cut_anywhere() const {
    const TileCost& cost = line_.cost;
    const double least = static_cast<double>(line_.least_steps()) * cost.step;
    const double share = queues_.share_of(line_.length() - cost.start, least);
    threads_.for_each(queues_.count + 1, [&](int queue) {
      const double mark = queue == 0 ? 0 : cost.start + queues_.mark_of(queue, share, least);
      cuts_[queue] = queue == queues_.count ? Cut{line_.tiles()} : cut_near(mark);
    });
  }

  OCTAVO_HOST_DEVICE Cut cut_near(double mark) const {
    const TileCost& cost = line_.cost;
    const int tile = line_.tile_at(mark);
    const int steps = line_.steps_of(tile % line_.round.tiles);
    const double before = mark - line_.position_of(tile) - cost.start;
    const double after = static_cast<double>(steps) * cost.step - before;
    if (after <= sliver * cost.partial && after < before + cost.start) return {tile + 1};
    if (before < std::max(sliver * cost.partial, cost.step)) return {tile};
    const auto step = static_cast<int>(std::round(before / cost.step));
    return step < steps ? Cut{tile, step} : Cut{tile + 1};
  }

  const Threads& threads_;
  const Line& line_;
  const Queues& queues_;
  Cut* cuts_;
  int* queues_before_;  ///< each tile of a round
};

}  // namespace octavo::attention
