#pragma once

// Turns a batch's lengths into a balanced work list, by prefix sums and searches. The host and the
// device run this same code, and make the same plan. It allocates nothing and throws nothing.

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdint>

#include "attention/batch_view.h"
#include "attention/cascade.h"
#include "attention/cutter.h"
#include "attention/queue_writer.h"

namespace octavo::attention {

/// The planner's arrays, in memory that is aligned to 8 bytes.
struct PlannerScratch {
  std::int64_t* steps_before;  ///< the narrow tiles' prefix sums, then the wide tiles'
  Cut* cuts;                   ///< [queues + 1]
  int* queues_before;          ///< [queues + 1]
  int* readers;                ///< of the narrow tiles, then of the wide ones
  int* wide_tiles_before;      ///< for each request, and then for each one's run
  Member* members;             ///< [requests], if there can be a cascade

  OCTAVO_HOST_DEVICE PlannerScratch(void* memory, const PlannerModel& model, const BatchView& batch)
      : steps_before(static_cast<std::int64_t*>(memory)) {
    const std::int64_t tiles = model.max_tiles(batch.requests, batch.query_tokens);
    cuts = reinterpret_cast<Cut*>(steps_before + tiles + 2);
    queues_before = reinterpret_cast<int*>(cuts + model.queues() + 1);
    readers = queues_before + model.queues() + 1;
    wide_tiles_before = readers + tiles;
    members = reinterpret_cast<Member*>(wide_tiles_before + std::ptrdiff_t{2} * batch.requests);
  }

  static std::size_t bytes(const PlannerModel& model, int requests, int query_tokens) {
    const std::int64_t tiles = model.max_tiles(requests, query_tokens);
    const std::size_t each = 2 * sizeof(int) + (model.cascade_tokens > 0 ? sizeof(Member) : 0);
    return (tiles + 2) * sizeof(std::int64_t) + (model.queues() + 1) * (sizeof(Cut) + sizeof(int)) +
           tiles * sizeof(int) + requests * each;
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
    has_runs_ = batch_.common_pages != nullptr && model_.cascade_tokens > 0 &&
                Cascade(threads_, model_, batch_, scratch_.members).find_runs();
    spreads_ = model_.spread_rows > 0;
    allows_medium_ = model_.allow_splits;  // without, a request's bits do not depend on the others
    Census census = {};
    // A second time, without spread segments or medium tiles, if those do not fit the batch.
    for (bool fits = false; !fits; spreads_ &= fits, allows_medium_ &= fits) {
      census = list_narrow_tiles();
      fits = census.wide_tiles <= most_wide_tiles(census);
    }
    if (census.is_malformed) return;
    narrow_ = census.narrow;
    narrow_rows_ = census.narrow_rows;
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
    std::uint8_t narrow_rows = 0;  ///< the most in a narrow or medium tile
    bool is_malformed = false;

    OCTAVO_HOST_DEVICE Census operator+(const Census& other) const {
      return {narrow + other.narrow, wide_tiles + other.wide_tiles,
              std::max(narrow_rows, other.narrow_rows), is_malformed || other.is_malformed};
    }
  };

  /// The tiles of one kind, and their queues.
  struct Part {
    bool is_wide = false;
    Line line = {};
    Queues queues = {};
    std::uint8_t depth = 0;
    bool is_lone = false;  ///< each tile has a queue to itself
  };

  /// That the batch may have as it was listed. No model has both spreads and medium tiles.
  OCTAVO_HOST_DEVICE unsigned most_wide_tiles(const Census& census) const {
    if (spreads_) return model_.spread_tiles / model_.rounds();  // each needs a partial
    return census.narrow_rows > model_.narrow.rows ? 0 : UINT_MAX;
  }

  /// Readers are numbered: first the requests, and then the runs, most of which have no tokens.
  OCTAVO_HOST_DEVICE int count_readers() const { return (has_runs_ ? 2 : 1) * batch_.requests; }

  OCTAVO_HOST_DEVICE Readers readers_at(int index) const {
    if (index >= batch_.requests) return scratch_.members[index - batch_.requests].run;
    const int tokens = batch_.tokens_of(index);
    if (tokens == 0) return {};
    const int keys = batch_.keys_of(index);
    return {.request = index,
            .first_token = batch_.query_offsets[index],
            .tokens = tokens,
            .first_position = keys - tokens,
            .keys = {has_runs_ ? scratch_.members[index].shared : 0, keys},
            .level = Level::of_own_keys(has_runs_ ? scratch_.members[index].levels : 0)};
  }

  OCTAVO_HOST_DEVICE Piece tile_at(const Readers& readers, int first_row) const {
    const int rows = std::min(model_.wide.rows, readers.tokens * model_.group - first_row);
    const auto seen_by = [&](int row) {
      return batch_.mask.visible(readers.first_position + row / model_.group, readers.keys.end);
    };
    int begin = std::max(seen_by(first_row).begin, readers.keys.begin);
    if (model_.has_segments) begin -= begin % model_.wide.key_step;
    const int end = std::min(seen_by(first_row + rows - 1).end, readers.keys.end);
    return {.page_ids = batch_.pages_of(readers.request),
            .first_token = readers.first_token,
            .first_position = readers.first_position,
            .first_row = first_row,
            .rows = rows,
            .keys = {begin, std::max(begin, end)},
            .level = readers.level};
  }

  OCTAVO_HOST_DEVICE int wide_rows_of(const Readers& readers) const {
    return model_.wide_rows_of(readers.tokens * model_.group, allows_medium_);
  }

  /// Few rows with segments have a wide tile for each of those, which is a split. 0 for others.
  OCTAVO_HOST_DEVICE int spread_of(const Readers& readers) const {
    const int rows = readers.tokens * model_.group;
    if (!spreads_ || rows == 0 || rows > model_.spread_rows) return 0;
    const KeyRange keys = tile_at(readers, 0).keys;
    const int segments = ceil_div(keys.end, segment_keys) - keys.begin / segment_keys;
    return std::min(segments, model_.spread_tiles + 1);  // which is too many all the same
  }

  /// A tile of the first round, once it is listed. A segment's `partial` is its number.
  OCTAVO_HOST_DEVICE Piece listed_tile(bool is_wide, int tile) const {
    const int index = scratch_.readers[is_wide ? narrow_.tiles + tile : tile];
    const Readers readers = readers_at(index);
    const int number = tile - scratch_.wide_tiles_before[index];
    const int segments = spread_of(readers);
    Piece piece = tile_at(readers, !is_wide       ? wide_rows_of(readers)
                                   : segments > 0 ? 0
                                                  : number * model_.wide.rows);
    if (segments <= 1) return piece;
    const int begin = (piece.keys.begin / segment_keys + number) * segment_keys;
    piece.keys = {std::max(piece.keys.begin, begin),
                  std::min(piece.keys.end, begin + segment_keys)};
    piece.splits = static_cast<std::int16_t>(segments);
    piece.partial = static_cast<std::int16_t>(number);
    return piece;
  }

  OCTAVO_HOST_DEVICE Census list_narrow_tiles() const {
    const auto count = [&](int index) {
      if (index < batch_.requests && batch_.check_lengths(index))
        return Census{.is_malformed = true};
      const Readers readers = readers_at(index);
      const Tiles tiles = model_.tiles_of(readers.tokens, allows_medium_);
      Census own{.wide_tiles = static_cast<unsigned>(std::max(tiles.wide, spread_of(readers)))};
      if (tiles.narrow == 0) return own;
      const Piece tile = tile_at(readers, wide_rows_of(readers));
      own.narrow = Survey::of_tile(model_.narrow.steps_of(tile));
      own.narrow_rows = static_cast<std::uint8_t>(tile.rows);
      return own;
    };
    return threads_.scan(count_readers(), count, [&](int index, Census before, Census own) {
      scratch_.wide_tiles_before[index] = static_cast<int>(before.wide_tiles);
      if (own.narrow.tiles == 0) return;
      scratch_.readers[before.narrow.tiles] = index;
      store_sums(scratch_.steps_before, before.narrow, own.narrow);
    });
  }

  OCTAVO_HOST_DEVICE Survey list_wide_tiles(unsigned tiles) const {
    const auto measure = [&](int tile) {
      const auto is_past = [&](int index) { return scratch_.wide_tiles_before[index] > tile; };
      scratch_.readers[narrow_.tiles + tile] = first_where(1, count_readers(), is_past) - 1;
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
    if (wide.tiles == 0) return model_.share_of(model_.teams, narrow, wide, has_runs_);
    return threads_.sum(model_.teams,
                        [&](int i) { return model_.share_of(i + 1, narrow, wide, has_runs_); });
  }

  OCTAVO_HOST_DEVICE Part narrow_part(const Share& share) const {
    Queues queues{.count = share.narrow_teams * model_.narrow_queues,
                  .width = share.narrow_teams,
                  .first_piece = model_.teams - share.narrow_teams,
                  .teams = model_.teams};
    // Where memory is the limit, steps are slower than one warpgroup alone would make them.
    const Survey all = narrow_.times(model_.rounds());
    TileCost cost = model_.narrow_cost(has_runs_);
    const float excess = share.narrow_time * static_cast<float>(queues.count) - all.work(cost);
    if (all.steps > 0) cost.step += std::max(excess, 0.0F) / static_cast<float>(all.steps);
    const bool is_all = wide_.tiles == 0 && !has_runs_;  // that the batch has
    if (is_all) queues.spare = model_.spare_share(cost.step, narrow_rows_);
    const bool is_lone = is_all && model_.is_faster_unsplit(all, narrow_rows_);
    return {
        .line = {cost, narrow_, model_.rounds(), scratch_.steps_before},
        .queues = queues,
        .depth = is_lone ? model_.lone.depth : model_.depth_for(all, queues.count, wide_.tiles > 0),
        .is_lone = is_lone};
  }

  OCTAVO_HOST_DEVICE Part wide_part(const Share& share) const {
    const int late = share.then_wide ? share.narrow_teams : 0;
    const int tokens = batch_.query_offsets[batch_.requests];
    const TileCost cost = has_runs_ ? model_.wide : model_.wide_cost(tokens, wide_.tiles);
    return {.is_wide = true,
            .line = {cost, wide_, model_.rounds(), wide_steps_before()},
            .queues = {.count = model_.teams - share.narrow_teams + late,
                       .width = model_.teams,
                       .first_piece = model_.narrow_queues * model_.teams,
                       .teams = model_.teams,
                       .late = late,
                       .delay = late > 0 ? share.narrow_time : 0}};
  }

  /// Every piece starts either a tile, or a queue in the middle of a tile.
  OCTAVO_HOST_DEVICE void fill(const Part& part) const {
    const Cutter cutter(threads_, part.line, part.queues, scratch_.cuts, scratch_.queues_before);
    if (part.is_lone) {
      cutter.cut_at_each_tile();
    } else {
      cutter.cut(model_.allow_splits);
    }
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
      if (piece.splits > 1) {
        piece.first_partial = static_cast<std::int16_t>(tile - piece.partial);
        piece.partial = static_cast<std::int16_t>(tile);
      }
      writer.write(queue, tile, piece);
    });
  }

  const Threads& threads_;
  const PlannerModel& model_;
  const BatchView& batch_;
  PlannerScratch scratch_;
  Piece* pieces_;
  bool has_runs_ = false;
  bool spreads_ = false;  ///< the segments of few rows
  bool allows_medium_ = false;
  int narrow_rows_ = 0;  ///< as in `Census`
  Survey narrow_ = {};   ///< of one round
  Survey wide_ = {};
};

}  // namespace octavo::attention
