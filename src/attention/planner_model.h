#pragma once

// What the planner knows of a kernel and a device, and how it shares the teams between narrow
// and wide tiles.
//
// Narrow tiles get just enough teams to finish with the wide ones. So decodes stream from memory on
// some multiprocessors while chunks keep the tensor cores of the others busy.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "attention/costs.h"
#include "attention/work_list.h"

namespace octavo::attention {

/// Sums over tiles of one kind.
struct Survey {
  std::int64_t steps = 0;
  int tiles = 0;
  int longest = 0;  ///< in steps

  OCTAVO_HOST_DEVICE static Survey of_tile(int steps) { return {steps, 1, steps}; }
  OCTAVO_HOST_DEVICE Survey operator+(const Survey& other) const {
    return {steps + other.steps, tiles + other.tiles, std::max(longest, other.longest)};
  }
  OCTAVO_HOST_DEVICE Survey times(int count) const {
    return {steps * count, tiles * count, longest};
  }
  OCTAVO_HOST_DEVICE float work(const TileCost& cost) const {
    return static_cast<float>(steps) * cost.step + static_cast<float>(tiles) * cost.start;
  }
};

struct Tiles {
  int narrow = 0;
  int wide = 0;

  OCTAVO_HOST_DEVICE Tiles operator+(Tiles other) const {
    return {narrow + other.narrow, wide + other.wide};
  }
};

/// One way to share the teams.
struct Share {
  int narrow_teams = 0;  ///< the last ones
  float narrow_time = 0;
  bool then_wide = false;  ///< whether those teams go on to wide tiles
  float score = INFINITY;  ///< about when all is done

  /// The better of the two, or else the first.
  OCTAVO_HOST_DEVICE Share operator+(const Share& other) const {
    return other.score < score ? other : *this;
  }
};

struct PlannerModel {
  int teams = 0;
  int team_size = 0;      ///< a divisor of `kv_heads`
  int narrow_queues = 0;  ///< in each team
  int kv_heads = 0;
  int group = 0;  ///< query heads for each KV head
  bool allow_splits = true;
  /// A wide tile's steps start at multiples of its `key_step`, and it is only cut into segments.
  bool has_segments = false;
  int spread_rows = 0;   ///< the most in a tile whose segments are splits
  int spread_tiles = 0;  ///< the most in all rounds of a batch that has such splits, those included
  int cascade_tokens = 0;  ///< only the batch's first so many query tokens can be in a cascade
  /// The most in a *medium* tile, if the kernel has one. It stands in a narrow queue, and keeps up
  /// with memory only while all teams read. So a batch has either such tiles or wide ones.
  int medium_rows = 0;
  TileCost narrow = {};
  TileCost wide = {};
  float memory_step = 0;  ///< nanoseconds of the whole device's bandwidth in a team's narrow step
  float memory_latency = h100.memory_latency;
  Contention contention = h100.contention;
  LoneTiles lone = h100.lone;
  float join = h100.join;
  float few_rows_serial_share = h100.few_rows_serial_share;
  float spare_queues = h100.spare_queues;

  OCTAVO_HOST_DEVICE constexpr int queues() const { return (narrow_queues + 1) * teams; }
  /// How often the batch's tiles are done, each time for other KV heads.
  OCTAVO_HOST_DEVICE constexpr int rounds() const { return kv_heads / team_size; }

  /// For plans under which every row meets the same keys in the same steps, whatever its tile.
  constexpr PlannerModel batch_invariant() const {
    PlannerModel model = *this;
    model.allow_splits = false;
    model.has_segments = true;
    model.spread_rows = allow_splits ? narrow.rows : 0;
    model.spread_tiles = 4096 / team_size;
    model.cascade_tokens = 0;
    model.medium_rows = model.narrow.rows = 0;
    return model;
  }

  /// Rows fill wide tiles; what is left over is narrow if it is few enough. A medium tile counts as
  /// narrow.
  OCTAVO_HOST_DEVICE int wide_rows_of(int rows, bool allows_medium) const {
    if (allows_medium && rows <= medium_rows) return 0;
    const int left_over = rows < wide.rows ? rows : rows % wide.rows;
    return left_over <= narrow.rows ? rows - left_over : rows;
  }
  OCTAVO_HOST_DEVICE Tiles tiles_of(int tokens, bool allows_medium = false) const {
    const int wide_rows = wide_rows_of(tokens * group, allows_medium);
    return {.narrow = wide_rows < tokens * group ? 1 : 0, .wide = ceil_div(wide_rows, wide.rows)};
  }

  /// The most tiles in one round of a batch within these limits.
  OCTAVO_HOST_DEVICE constexpr std::int64_t max_tiles(int requests, int query_tokens) const {
    const std::int64_t cascaded = std::min(query_tokens, cascade_tokens);
    return requests + std::min<std::int64_t>(requests, cascaded) + spread_tiles / rounds() +
           (query_tokens + Level::most * cascaded) * group / wide.rows;
  }
  constexpr std::int64_t max_pieces(int requests, int query_tokens) const {
    return queues() + max_tiles(requests, query_tokens) * rounds();
  }

  /// What tiles of so many keys add to a full device's time. Reads cost nothing, as is nearly true
  /// of pages that many tiles read at once.
  OCTAVO_HOST_DEVICE float time_of(Tiles tiles, int keys) const {
    const auto work = [&](int count, const TileCost& cost) {
      return static_cast<float>(count) * static_cast<float>(ceil_div(keys, cost.key_step)) *
             cost.step;
    };
    return per_team(work(tiles.narrow, narrow) / static_cast<float>(narrow_queues) +
                    work(tiles.wide, wide));
  }

  /// The same for one run of `tokens`, in place of the tiles that its requests have `apart`. A long
  /// tile takes its time even on an idle device. The run bears its `weight` in the batch of that.
  OCTAVO_HOST_DEVICE float time_together(int tokens, Tiles apart, int keys, float weight) const {
    const Tiles tiles = tiles_of(tokens);
    const auto overhead = [&](Tiles counted, float each_narrow, float each_wide) {
      return per_team(static_cast<float>(counted.narrow) * each_narrow /
                          static_cast<float>(narrow_queues) +
                      static_cast<float>(counted.wide) * each_wide);
    };
    const float busy = time_of(tiles, keys) + overhead(tiles, narrow.start, wide.start) +
                       overhead(tiles + apart, join, join);
    const TileCost& cost = tiles.wide > 0 ? wide : narrow;
    const float whole = static_cast<float>(ceil_div(keys, cost.key_step)) * cost.step;
    const float soonest = allow_splits ? std::min(whole, std::sqrt(whole * cost.partial)) : whole;
    return std::max(busy, weight * soonest) + weight * join;
  }

  /// In a batch with a cascade, most narrow tiles are short, and end in a join.
  OCTAVO_HOST_DEVICE TileCost narrow_cost(bool has_runs) const {
    TileCost cost = narrow;
    if (has_runs) cost.start += join;
    return cost;
  }

  /// For a batch whose `tokens` can only half fill its wide `tiles`, as drafts do. A split then has
  /// less to write, and to merge. That counts only where splits put idle teams to work: tiles that
  /// keep them all busy are bound by memory, and gain nothing from being evened out.
  OCTAVO_HOST_DEVICE TileCost wide_cost(int tokens, int tiles) const {
    const float filling = static_cast<float>(tokens) * static_cast<float>(group) /
                          (static_cast<float>(tiles) * static_cast<float>(wide.rows));
    TileCost cost = wide;
    if (filling > 0.5F || tiles * rounds() >= teams) return cost;
    cost.partial *= filling;
    cost.serial_share = few_rows_serial_share;
    return cost;
  }

  /// The share that gives the narrow tiles `count` teams. The surveys are of all rounds.
  OCTAVO_HOST_DEVICE Share share_of(int count, const Survey& narrow_tiles, const Survey& wide_tiles,
                                    bool has_runs) const {
    const auto n = static_cast<float>(count);
    const auto all = static_cast<float>(teams);
    const float alone =
        narrow_tiles.work(narrow_cost(has_runs)) / (n * static_cast<float>(narrow_queues));
    const float memory_time = static_cast<float>(narrow_tiles.steps) * memory_step;
    if (wide_tiles.tiles == 0) return {count, std::max(alone, memory_time)};

    const float time =
        std::max(alone, static_cast<float>(contention.memory_slowdown) * memory_time);
    const float wide_work = static_cast<float>(contention.wide_slowdown) * wide_tiles.work(wide);
    const float switched = time + wide.start + wide.partial;
    const float together = (wide_work + n * switched) / all;
    const bool then_wide = count == teams || together > switched;
    const float wide_time = then_wide ? together : wide_work / (all - n);
    // Between equal ends, prefer slack on both sides: the costs are only estimates.
    constexpr float slack_weight = 0.01F;
    return {count, time, then_wide, std::max(time, wide_time) + slack_weight * (alone + wide_time)};
  }

  /// Whether a batch of these tiles alone, of up to `rows` each, ends soonest if each has a queue
  /// and is not split. Splits only help until memory is the limit, and they cost a merge. With one
  /// queue a team, as in the `mma.sync` kernel, the cutter's own choice measured as well or better.
  OCTAVO_HOST_DEVICE bool is_faster_unsplit(const Survey& narrow_tiles, int rows) const {
    if (narrow_queues == 1 || rows > narrow.rows) return false;
    if (narrow_tiles.tiles > teams * narrow_queues) return false;
    const auto steps = static_cast<float>(narrow_tiles.steps);
    const float mean = steps / static_cast<float>(narrow_tiles.tiles);
    const float step =
        std::max(lone.least_step, lone.step_share * narrow.step) * (rows > 8 ? lone.many_rows : 1);
    const float together = std::max(mean * step, lone.drift * steps * memory_step);
    const float tail = (static_cast<float>(narrow_tiles.longest) - mean) * step;
    return together + tail <= steps * memory_step + lone.merge;
  }

  /// The share of the queues that a batch of narrow tiles alone, of up to `rows` each, can leave
  /// idle. Memory has slowed its steps to `step`, and they are quicker in fewer queues.
  OCTAVO_HOST_DEVICE float spare_share(float step, int rows) const {
    if (narrow_queues == 1 || rows > narrow.rows) return 0;
    return std::min(spare_queues, 1 - narrow.step / step);
  }

  /// Just enough reads in flight to fill the bus, or the narrow tiles' share of it. More would only
  /// queue, and a team's members would drift apart, so that memory no longer serves their heads in
  /// one run.
  OCTAVO_HOST_DEVICE std::uint8_t depth_for(const Survey& narrow_tiles, int queues,
                                            bool beside_wide) const {
    const float walkers =
        std::clamp(static_cast<float>(narrow_tiles.steps) / 4, 1.0F, static_cast<float>(queues));
    const float share = beside_wide ? static_cast<float>(contention.narrow_bus_share) : 1;
    const float wanted = share * memory_latency / memory_step;
    std::uint8_t depth = 1;
    while (depth < 64 && static_cast<float>(depth) * walkers < wanted) depth *= 2;
    return depth;
  }

  /// Of the work in one round.
  OCTAVO_HOST_DEVICE float per_team(float work) const {
    return work * static_cast<float>(rounds()) / static_cast<float>(teams);
  }
};

/// The largest team that leaves about as few of the device's `blocks` idle as any other would.
constexpr int choose_team_size(int kv_heads, int blocks) {
  int size = std::min(kv_heads, blocks);
  while (kv_heads % size != 0 || blocks % size > blocks / 50) --size;
  return size;
}

/// A step that visits every team, in an order that spreads any run of neighbours evenly.
constexpr int choose_team_stride(int teams) {
  int stride = teams * 618 / 1000;  // the golden section
  while (std::gcd(stride, teams) != 1) ++stride;
  return stride;
}

}  // namespace octavo::attention
