#pragma once

// Turns a batch's lengths into a balanced work list, by prefix sums and searches. The host and the
// device run this same code, and make the same plan. It allocates nothing and throws nothing.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/batch_view.h"
#include "attention/cutter.h"
#include "attention/queue_writer.h"

namespace octavo::attention {

/// The planner's arrays, in memory that is aligned to 8 bytes.
struct PlannerScratch {
  std::int64_t* steps_before;  ///< the narrow tiles' prefix sums, then the wide tiles'
  Cut* cuts;                   ///< [queues + 1]
  int* queues_before;          ///< [queues + 1]
  int* requests;               ///< of the narrow tiles, then of the wide ones
  int* wide_tiles_before;      ///< [requests]

  OCTAVO_HOST_DEVICE PlannerScratch(void* memory, const PlannerModel& model, const BatchView& batch)
      : steps_before(static_cast<std::int64_t*>(memory)) {
    const std::int64_t tiles = model.max_tiles(batch.requests, batch.query_tokens);
    cuts = reinterpret_cast<Cut*>(steps_before + tiles + 2);
    queues_before = reinterpret_cast<int*>(cuts + model.queues() + 1);
    requests = queues_before + model.queues() + 1;
    wide_tiles_before = requests + tiles;
  }

  static std::size_t bytes(const PlannerModel& model, int requests, int query_tokens) {
    const std::int64_t tiles = model.max_tiles(requests, query_tokens);
    return (tiles + 2) * sizeof(std::int64_t) + (model.queues() + 1) * (sizeof(Cut) + sizeof(int)) +
           (tiles + requests) * sizeof(int);
  }
};

/// The planner's `Threads` on the host. A thread block has the same calls: all its threads make
/// each of them, and see each other's writes when it returns.
struct OneThread {
  template <class Work>
  void for_each(int count, Work work) const {
    for (int i = 0; i < count; ++i) work(i);
  }

  /// Returns the sum of all `value_of(i)`, and calls `store(i, sum before i, value)`.
  template <class ValueOf, class Store>
  auto scan(int count, ValueOf value_of, Store store) const {
    decltype(value_of(0)) sum = {};
    for (int i = 0; i < count; ++i) {
      const auto value = value_of(i);
      store(i, sum, value);
      sum = sum + value;
    }
    return sum;
  }

  template <class ValueOf>
  auto sum(int count, ValueOf value_of) const {
    return scan(count, value_of, [](int, const auto&, const auto&) {});
  }
};

template <class Threads>
class Planner {
 public:
  OCTAVO_HOST_DEVICE Planner(const Threads& threads, const PlannerModel& model,
                             const BatchView& batch, void* scratch, Piece* pieces)
      : threads_(threads),
        model_(model),
        batch_(batch),
        scratch_(scratch, model, batch),
        pieces_(pieces) {}

  /// Leaves every queue empty if a request's lengths are malformed. It reads no page id.
  OCTAVO_HOST_DEVICE void plan() {
    threads_.for_each(model_.queues(), [&](int queue) { pieces_[queue] = Piece{}; });
    const Census census = list_narrow_tiles();
    if (census.malformed > 0) return;
    narrow_ = census.narrow;
    wide_ = list_wide_tiles(census.wide_tiles);
    const Share share = divide_teams();
    // A loop, since a GPU takes longer to fetch this code than to run it.
    for (int kind = narrow_.tiles > 0 ? 0 : 1; kind < (wide_.tiles > 0 ? 2 : 1); ++kind) {
      fill(kind == 0 ? narrow_part(share) : wide_part(share));
    }
  }

 private:
  struct Census {
    Survey narrow = {};
    unsigned wide_tiles = 0;
    int malformed = 0;

    OCTAVO_HOST_DEVICE Census operator+(const Census& other) const {
      return {narrow + other.narrow, wide_tiles + other.wide_tiles, malformed + other.malformed};
    }
  };

  /// The tiles of one kind, and their queues.
  struct Part {
    bool is_wide = false;
    Line line = {};
    Queues queues = {};
    std::int16_t depth = 0;
  };

  /// A request's rows fill wide tiles; what is left over is narrow if it is few enough.
  OCTAVO_HOST_DEVICE int wide_rows_of(int rows) const {
    const int left_over = rows < model_.wide.rows ? rows : rows % model_.wide.rows;
    return left_over <= model_.narrow.rows ? rows - left_over : rows;
  }

  OCTAVO_HOST_DEVICE Piece tile_at(int request, int first_row) const {
    const int tokens = batch_.tokens_of(request);
    const int keys = batch_.keys_of(request);
    const int rows = std::min(model_.wide.rows, tokens * model_.group - first_row);
    const auto seen_by = [&](int row) {
      return batch_.mask.visible(keys - tokens + row / model_.group, keys);
    };
    const int begin = seen_by(first_row).begin;
    return {.page_ids = batch_.pages_of(request),
            .first_token = batch_.query_offsets[request],
            .first_position = keys - tokens,
            .first_row = first_row,
            .rows = rows,
            .keys = {begin, std::max(begin, seen_by(first_row + rows - 1).end)}};
  }

  /// A tile of the first round, once it is listed.
  OCTAVO_HOST_DEVICE Piece listed_tile(bool is_wide, int tile) const {
    const int request = scratch_.requests[is_wide ? narrow_.tiles + tile : tile];
    return tile_at(request, is_wide
                                ? (tile - scratch_.wide_tiles_before[request]) * model_.wide.rows
                                : wide_rows_of(batch_.tokens_of(request) * model_.group));
  }

  OCTAVO_HOST_DEVICE Census list_narrow_tiles() const {
    const auto count = [&](int request) {
      if (batch_.check_lengths(request)) return Census{.malformed = 1};
      const int rows = batch_.tokens_of(request) * model_.group;
      const int wide_rows = wide_rows_of(rows);
      Census own{.wide_tiles = static_cast<unsigned>(ceil_div(wide_rows, model_.wide.rows))};
      if (wide_rows < rows) {
        own.narrow = Survey::of_tile(model_.narrow.steps_of(tile_at(request, wide_rows)));
      }
      return own;
    };
    return threads_.scan(batch_.requests, count, [&](int request, Census before, Census own) {
      scratch_.wide_tiles_before[request] = static_cast<int>(before.wide_tiles);
      if (own.narrow.tiles == 0) return;
      scratch_.requests[before.narrow.tiles] = request;
      store_sums(scratch_.steps_before, before.narrow, own.narrow);
    });
  }

  OCTAVO_HOST_DEVICE Survey list_wide_tiles(unsigned tiles) const {
    const auto measure = [&](int tile) {
      const auto is_past = [&](int request) { return scratch_.wide_tiles_before[request] > tile; };
      scratch_.requests[narrow_.tiles + tile] = first_where(1, batch_.requests, is_past) - 1;
      return Survey::of_tile(model_.wide.steps_of(listed_tile(true, tile)));
    };
    return threads_.scan(static_cast<int>(tiles), measure, [&](int, Survey before, Survey own) {
      store_sums(wide_steps_before(), before, own);
    });
  }

  OCTAVO_HOST_DEVICE static void store_sums(std::int64_t* sums, Survey before, Survey own) {
    if (before.tiles == 0) sums[0] = 0;
    sums[before.tiles + 1] = before.steps + own.steps;
  }

  OCTAVO_HOST_DEVICE std::int64_t* wide_steps_before() const {
    return scratch_.steps_before + narrow_.tiles + 1;
  }

  /// Tries every number of narrow teams, and keeps the one that ends first.
  OCTAVO_HOST_DEVICE Share divide_teams() const {
    if (narrow_.tiles == 0) return {};
    const Survey narrow = narrow_.times(model_.rounds());
    const Survey wide = wide_.times(model_.rounds());
    if (wide.tiles == 0) return model_.share_of(model_.teams, narrow, wide);
    return threads_.sum(model_.teams, [&](int i) { return model_.share_of(i + 1, narrow, wide); });
  }

  OCTAVO_HOST_DEVICE Part narrow_part(const Share& share) const {
    const Queues queues{.count = share.narrow_teams * model_.narrow_queues,
                        .width = share.narrow_teams,
                        .first_piece = model_.teams - share.narrow_teams,
                        .teams = model_.teams};
    // Where memory is the limit, steps are slower than one warpgroup alone would make them.
    const Survey all = narrow_.times(model_.rounds());
    TileCost cost = model_.narrow;
    const float excess = share.narrow_time * static_cast<float>(queues.count) - all.work(cost);
    if (all.steps > 0) cost.step += std::max(excess, 0.0F) / static_cast<float>(all.steps);
    return {.line = {cost, narrow_, model_.rounds(), scratch_.steps_before},
            .queues = queues,
            .depth = model_.depth_for(all, queues.count, wide_.tiles > 0)};
  }

  OCTAVO_HOST_DEVICE Part wide_part(const Share& share) const {
    const int late = share.then_wide ? share.narrow_teams : 0;
    return {.is_wide = true,
            .line = {model_.wide, wide_, model_.rounds(), wide_steps_before()},
            .queues = {.count = model_.teams - share.narrow_teams + late,
                       .width = model_.teams,
                       .first_piece = model_.narrow_queues * model_.teams,
                       .teams = model_.teams,
                       .late = late,
                       .delay = late > 0 ? share.narrow_time : 0}};
  }

  /// Every piece starts either a tile, or a queue in the middle of a tile.
  OCTAVO_HOST_DEVICE void fill(const Part& part) const {
    Cutter(threads_, part.line, part.queues, scratch_.cuts, scratch_.queues_before)
        .cut(model_.allow_splits);
    const QueueWriter writer{
        .queues = part.queues,
        .cuts = scratch_.cuts,
        .key_step = part.line.cost.key_step,
        .aligns_walks = part.is_wide,
        .pieces = pieces_,
        .spare = model_.queues() + (part.is_wide ? narrow_.tiles * model_.rounds() : 0)};
    const int tiles = part.line.tiles();
    threads_.for_each(tiles + part.queues.count, [&](int i) {
      const int queue = i < tiles ? writer.queue_of(i) : i - tiles;
      if (i >= tiles && writer.cuts[queue].step == 0) return;
      const int tile = i < tiles ? i : writer.cuts[queue].tile;
      Piece piece = listed_tile(part.is_wide, tile % part.line.round.tiles);
      piece.first_head = tile / part.line.round.tiles * model_.team_size;
      piece.depth = part.depth;
      writer.write(queue, tile, piece);
    });
  }

  const Threads& threads_;
  const PlannerModel& model_;
  const BatchView& batch_;
  PlannerScratch scratch_;
  Piece* pieces_;
  Survey narrow_ = {};  ///< of one round
  Survey wide_ = {};
};

}  // namespace octavo::attention
