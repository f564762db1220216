#pragma once

#include <array>
#include <vector>

#include "attention/planner.h"

namespace octavo::attention {

using Requests = std::vector<std::array<int, 2>>;  ///< (query tokens, keys)

inline PlannerModel hopper(int heads = 32, int kv_heads = 8, int blocks = 132) {
  const int team_size = choose_team_size(kv_heads, blocks);
  return {.teams = blocks / team_size,
          .team_size = team_size,
          .narrow_queues = 3,
          .kv_heads = kv_heads,
          .group = heads / kv_heads,
          .narrow = {.rows = 16, .key_step = 64, .step = 900, .start = 3000, .partial = 60},
          .wide = {.rows = 128, .key_step = 128, .step = 1700, .start = 3000, .partial = 2500},
          .memory_step = 5.4F * static_cast<float>(team_size)};
}

/// As on a GPU, no item of a call can rely on those before it.
struct Backwards : OneThread {
  template <class Work>
  void for_each(int count, Work work) const {
    for (int i = count - 1; i >= 0; --i) work(i);
  }

  template <class ValueOf, class Store>
  auto scan(int count, ValueOf value_of, Store store) const {
    std::vector<decltype(value_of(0))> values(count);
    for_each(count, [&](int i) { values[i] = value_of(i); });
    decltype(values) sums(count + 1);
    for (int i = 0; i < count; ++i) sums[i + 1] = sums[i] + values[i];
    for_each(count, [&](int i) { store(i, sums[i], values[i]); });
    return sums.back();
  }
};

struct Sharing {
  std::vector<std::int32_t> common = {};  ///< pages of one key each
  bool is_forced = false;
};

/// A batch, its work list, and that list's queues.
struct Planned {
  template <class Threads = OneThread>
  Planned(const PlannerModel& model, const Requests& requests, Mask mask = {}, Threads threads = {},
          const Sharing& sharing = {})
      : model(model), mask(mask) {
    for (const auto& [tokens, keys] : requests) {
      query_offsets.push_back(query_offsets.back() + tokens);
      kv_lengths.push_back(keys);
    }
    const auto count = static_cast<int>(requests.size());
    const int tokens = query_offsets.back();
    table.resize(count);
    const BatchView batch{.form = BatchView::Form::table,
                          .requests = count,
                          .query_offsets = query_offsets.data(),
                          .kv_lengths = kv_lengths.data(),
                          .page_ids = table.data(),
                          .common_pages = sharing.common.empty() ? nullptr : sharing.common.data(),
                          .must_share = sharing.is_forced,
                          .row_stride = 1,
                          .columns = max_length,
                          .extent = count,
                          .mask = mask,
                          .query_tokens = tokens};
    std::vector<Piece> pieces(model.max_pieces(count, tokens), Piece{.rows = -1});
    std::vector<std::int64_t> scratch(ceil_div(PlannerScratch::bytes(model, count, tokens), 8), -1);
    Planner(threads, model, batch, scratch.data(), pieces.data()).plan();
    for (int head = 0; head < model.queues(); ++head) {
      auto& queue = queues.emplace_back();
      for (int i = head; i != Piece::none && pieces.at(i).rows != 0; i = pieces[i].next) {
        queue.push_back(pieces[i]);
      }
    }
  }

  bool is_wide(std::size_t queue) const {
    return static_cast<int>(queue) >= model.queues() - model.teams;
  }

  double cost_of(std::size_t queue) const {
    const TileCost& cost = is_wide(queue) ? model.wide : model.narrow;
    double sum = 0;
    for (const Piece& piece : queues[queue]) sum += cost.start + cost.step * cost.steps_of(piece);
    return sum;
  }

  int narrow_teams() const {
    int count = 0;
    for (int team = 0; team < model.teams; ++team) count += queues[team].empty() ? 0 : 1;
    return count;
  }

  int busy_teams() const {
    int count = 0;
    for (int team = 0; team < model.teams; ++team) {
      bool is_busy = false;
      for (int i = team; i < model.queues(); i += model.teams) is_busy |= !queues[i].empty();
      count += is_busy ? 1 : 0;
    }
    return count;
  }

  /// The longest queue over the mean one, among [begin, end).
  double imbalance(int begin, int end) const {
    double longest = 0;
    double sum = 0;
    for (int queue = begin; queue < end; ++queue) {
      longest = std::max(longest, cost_of(queue));
      sum += cost_of(queue);
    }
    return longest / (sum / (end - begin));
  }

  PlannerModel model;
  Mask mask;
  std::vector<std::int32_t> query_offsets = {0};
  std::vector<std::int32_t> kv_lengths;
  std::vector<std::int32_t> table;  ///< an entry a request, so that a piece shows whose it reads
  std::vector<std::vector<Piece>> queues;
};

}  // namespace octavo::attention
