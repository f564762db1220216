#pragma once

// Turns a batch's lengths into a balanced work list. Plain code for host and device: it allocates
// nothing and throws nothing.
//
// Narrow tiles get just enough teams to finish with the wide ones. So decodes stream from memory on
// some multiprocessors while chunks keep the tensor cores of the others busy.

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "attention/costs.h"
#include "attention/cutter.h"

namespace octavo::attention {

/// All that the planner knows of a kernel and a device.
struct PlannerModel {
  int teams = 0;
  int team_size = 0;      ///< a divisor of `kv_heads`
  int narrow_queues = 0;  ///< in each team
  int kv_heads = 0;
  int group = 0;  ///< query heads for each KV head
  Mask mask = {};
  bool allow_splits = true;
  TileCost narrow = {};
  TileCost wide = {};
  float memory_step = 0;  ///< nanoseconds of the whole device's bandwidth in a team's narrow step
  float memory_latency = h100.memory_latency;
  Contention contention = h100.contention;

  OCTAVO_HOST_DEVICE constexpr int queues() const { return (narrow_queues + 1) * teams; }

  /// The most pieces that a batch within these limits can need.
  constexpr std::int64_t max_pieces(int requests, int query_tokens) const {
    const std::int64_t tiles = requests + std::int64_t{query_tokens} * group / wide.rows;
    return queues() + tiles * (kv_heads / team_size);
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

/// A valid batch's lengths, as in `Batch`.
struct Lengths {
  int requests = 0;
  const std::int32_t* query_offsets = nullptr;
  const std::int32_t* kv_lengths = nullptr;
  const std::int32_t* page_offsets = nullptr;
};

/// Counts of what teams do, which each of their members does.
struct WorkSummary {
  int narrow_tiles = 0;
  int wide_tiles = 0;
  int splits = 0;
  int busy_teams = 0;
  int pieces = 0;  ///< the room left for pieces; the batch's page ids go right after it
};

class Planner {
 public:
  OCTAVO_HOST_DEVICE Planner(const PlannerModel& model, const Lengths& batch, Piece* pieces)
      : model_(model), batch_(batch), pieces_(pieces) {}

  OCTAVO_HOST_DEVICE WorkSummary plan() {
    const Survey narrow = survey(Kind::narrow);
    const Survey wide = survey(Kind::wide);
    const int teams = model_.teams;
    WorkSummary summary{.narrow_tiles = narrow.tiles,
                        .wide_tiles = wide.tiles,
                        .pieces = model_.queues() + narrow.tiles + wide.tiles};
    first_page_ = summary.pieces * static_cast<int>(sizeof(Piece) / sizeof(std::int32_t));
    for (int queue = 0; queue < model_.queues(); ++queue) pieces_[queue] = Piece{};

    const Share share = divide_teams(narrow, wide);
    if (narrow.tiles > 0) {
      const Queues queues{.count = share.narrow_teams * model_.narrow_queues,
                          .width = share.narrow_teams,
                          .first_piece = teams - share.narrow_teams,
                          .teams = teams};
      // Where memory is the limit, steps are slower than one warpgroup alone would make them.
      TileCost cost = model_.narrow;
      const double excess = share.narrow_time * queues.count - narrow.work(cost);
      if (narrow.steps > 0) cost.step += static_cast<float>(std::max(excess, 0.0) / narrow.steps);
      depth_ =
          choose_depth(narrow, queues, wide.tiles > 0 ? model_.contention.narrow_bus_share : 1);
      summary.splits +=
          cut(Kind::narrow, narrow, cost, queues, model_.queues(), model_.allow_splits).splits();
    }
    if (wide.tiles > 0) {
      const int late = share.then_wide ? share.narrow_teams : 0;
      const Queues queues{.count = teams - share.narrow_teams + late,
                          .width = teams,
                          .first_piece = model_.narrow_queues * teams,
                          .teams = teams,
                          .late = late,
                          .delay = share.narrow_time};
      summary.splits += cut_wide(wide, queues, model_.queues() + narrow.tiles);
    }
    for (int team = 0; team < teams; ++team) {
      if (pieces_[team].rows + pieces_[model_.narrow_queues * teams + team].rows > 0) {
        ++summary.busy_teams;
      }
    }
    return summary;
  }

 private:
  enum class Kind : std::uint8_t { narrow, wide };

  struct Survey {
    int tiles = 0;
    double steps = 0;
    int longest = 0;  ///< in steps

    OCTAVO_HOST_DEVICE double work(const TileCost& cost) const {
      return steps * cost.step + static_cast<double>(tiles) * cost.start;
    }
  };

  struct Share {
    int narrow_teams = 0;  ///< the last ones
    double narrow_time = 0;
    bool then_wide = false;  ///< whether those teams go on to wide tiles
  };

  /// A request's rows fill wide tiles; what is left over is narrow if it is few enough.
  template <class Visit>
  OCTAVO_HOST_DEVICE void for_each_tile(Kind kind, Visit visit) const {
    for (int request = 0; request < batch_.requests; ++request) {
      const int tokens = batch_.query_offsets[request + 1] - batch_.query_offsets[request];
      const int rows = tokens * model_.group;
      const int left_over = rows < model_.wide.rows ? rows : rows % model_.wide.rows;
      const int wide_rows = left_over <= model_.narrow.rows ? rows - left_over : rows;
      const int end = kind == Kind::wide ? wide_rows : rows;
      for (int row = kind == Kind::wide ? 0 : wide_rows; row < end; row += model_.wide.rows) {
        visit(tile_at(request, tokens, row, std::min(model_.wide.rows, end - row)));
      }
    }
  }

  OCTAVO_HOST_DEVICE Piece tile_at(int request, int tokens, int first_row, int rows) const {
    const int kv_length = batch_.kv_lengths[request];
    const int position = kv_length - tokens;
    const Mask& mask = model_.mask;
    const int begin = mask.visible(position + first_row / model_.group, kv_length).begin;
    const int end = mask.visible(position + (first_row + rows - 1) / model_.group, kv_length).end;
    return {.first_token = batch_.query_offsets[request],
            .first_position = position,
            .first_page = first_page_ + batch_.page_offsets[request] - batch_.page_offsets[0],
            .first_row = first_row,
            .rows = rows,
            .keys = {begin, std::max(begin, end)}};
  }

  OCTAVO_HOST_DEVICE Survey survey(Kind kind) const {
    const TileCost& cost = kind == Kind::narrow ? model_.narrow : model_.wide;
    const int rounds = model_.kv_heads / model_.team_size;
    Survey survey;
    for_each_tile(kind, [&](const Piece& tile) {
      const int steps = cost.steps_of(tile);
      survey.tiles += rounds;
      survey.steps += static_cast<double>(steps) * rounds;
      survey.longest = std::max(survey.longest, steps);
    });
    return survey;
  }

  /// Tries every number of narrow teams, and keeps the one that ends first.
  OCTAVO_HOST_DEVICE Share divide_teams(const Survey& narrow, const Survey& wide) const {
    if (narrow.tiles == 0) return {};
    const int teams = model_.teams;
    const double narrow_work = narrow.work(model_.narrow) / model_.narrow_queues;
    const double memory_time = narrow.steps * model_.memory_step;
    if (wide.tiles == 0) return {teams, std::max(narrow_work / teams, memory_time)};

    const double wide_work = model_.contention.wide_slowdown * wide.work(model_.wide);
    const double least_time = model_.contention.memory_slowdown * memory_time;
    const double switching = model_.wide.start + model_.wide.partial;
    Share best;
    double best_score = INFINITY;
    for (int n = 1; n <= teams; ++n) {
      const double time = std::max(narrow_work / n, least_time);
      const double together = (wide_work + n * (time + switching)) / teams;
      const bool then_wide = n == teams || together > time + switching;
      const double wide_time = then_wide ? together : wide_work / (teams - n);
      // Between equal ends, prefer slack on both sides: the costs are only estimates.
      constexpr double slack_weight = 0.01;
      const double score = std::max(time, wide_time) + slack_weight * (narrow_work / n + wide_time);
      if (score < best_score) {
        best_score = score;
        best = {n, time, then_wide};
      }
    }
    return best;
  }

  /// Just enough reads in flight to fill a `share` of the bus. More would only queue, and a team's
  /// members would drift apart, so that memory no longer serves their heads in one run.
  OCTAVO_HOST_DEVICE std::int16_t choose_depth(const Survey& narrow, const Queues& queues,
                                               double share) const {
    const double walkers = std::clamp<double>(narrow.steps / 4, 1, queues.count);
    std::int16_t depth = 1;
    const double wanted = share * model_.memory_latency / model_.memory_step;
    while (depth < 64 && depth * walkers < wanted) depth *= 2;
    return depth;
  }

  /// Wide tiles are dear to merge, so they stay whole if that ends no later than a perfect cut.
  OCTAVO_HOST_DEVICE int cut_wide(const Survey& survey, const Queues& queues, int spare) const {
    const TileCost& cost = model_.wide;
    const double if_split =
        (survey.work(cost) + queues.late * queues.delay) / queues.count + cost.start + cost.partial;
    if (model_.allow_splits && cost.start + survey.longest * cost.step <= if_split) {
      if (cut(Kind::wide, survey, cost, queues, spare, false).end() <= if_split) return 0;
      for (int queue = 0; queue < queues.count; ++queue) pieces_[queues.head_of(queue)] = Piece{};
    }
    Cutter cutter = cut(Kind::wide, survey, cost, queues, spare, model_.allow_splits);
    cutter.align_walks();
    return cutter.splits();
  }

  OCTAVO_HOST_DEVICE Cutter cut(Kind kind, const Survey& survey, const TileCost& cost,
                                const Queues& queues, int spare, bool allow_splits) const {
    Cutter cutter(cost, queues, allow_splits, survey.work(cost),
                  static_cast<double>(survey.longest) * cost.step, pieces_, spare);
    for (int head = 0; head < model_.kv_heads; head += model_.team_size) {
      for_each_tile(kind, [&](Piece tile) {
        tile.first_head = head;
        tile.depth = depth_;
        cutter.place(tile);
      });
    }
    return cutter;
  }

  PlannerModel model_;
  Lengths batch_;
  Piece* pieces_;
  int first_page_ = 0;  ///< where the batch's page ids start, in words from piece 0
  std::int16_t depth_ = 0;
};

}  // namespace octavo::attention
