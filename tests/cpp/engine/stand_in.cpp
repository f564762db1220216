#include "engine/stand_in.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace octavo::engine {
namespace {

/// Each group and each part of a state has a `salt` of its own.
std::uint64_t extend(std::uint64_t so_far, std::int32_t token, int salt) {
  return random_bits(random_bits(so_far, salt), token);
}

int salt_of_part(int part) { return 100 + part; }

int first_seen(int window, int position) {
  return window == 0 ? 0 : std::max(0, position - window + 1);
}

/// Terms are added up, so a running sum gives every window's.
std::uint64_t term(std::uint64_t slot, int position) { return random_bits(slot, position); }

}  // namespace

StandIn::StandIn(model::CacheGroups groups, int frames) : groups_(std::move(groups)) {
  for (const model::PageGroup& group : groups_.paged) {
    frame_cells_ = std::lcm(frame_cells_, group.pages_per_frame * groups_.page_size);
  }
  frame_cells_ = round_up(std::size_t{1 + ops::max_drafts}, frame_cells_);
  cells_.assign(frames * frame_cells_, 0xBAD);
}

std::uint64_t& StandIn::slot(int group, std::int64_t id) {
  const std::size_t page_cells = frame_cells_ / groups_.paged[group].pages_per_frame;
  return cells_.at(id / groups_.page_size * page_cells + id % groups_.page_size);
}

std::vector<std::uint64_t> StandIn::run(const model::Inputs& inputs) {
  std::vector<std::uint64_t> rows(inputs.tokens.shape[0]);
  if (rows.empty()) return rows;
  for (int part = 0; part < groups_.state_parts; ++part) recur(part, inputs, rows);
  for (int group = 0; group < std::ssize(groups_.paged); ++group) {
    attend(group, inputs, rows);
  }
  return rows;
}

void StandIn::attend(int group, const model::Inputs& inputs, std::vector<std::uint64_t>& rows) {
  const int size = groups_.page_size;
  const int window = groups_.paged[group].window;
  const auto* slots = inputs.slots.select(0, group).as<std::int64_t>();
  const auto* query_offsets = inputs.batch.query_offsets.as<std::int32_t>();
  const TensorView table = inputs.batch.tables.select(0, group);
  // As on a device, every request appends before any attends.
  for (const bool appends : {true, false}) {
    for (int request = 0; request < inputs.batch.kv_lengths.shape[0]; ++request) {
      if (query_offsets[request] == query_offsets[request + 1]) continue;
      const int seat = inputs.batch.table_rows.as<std::int32_t>()[request];
      const auto* pages = table.select(0, seat).as<std::int32_t>();
      const auto at = [&](int position) {
        return slot(group, pages[position / size] * size + position % size);
      };
      const int end = query_offsets[request + 1];
      // The row that position 0 would have.
      const int origin = end - inputs.batch.kv_lengths.as<std::int32_t>()[request];
      int oldest = first_seen(window, query_offsets[request] - origin);
      int next = oldest;
      std::uint64_t sum = 0;
      for (int i = query_offsets[request]; i < end; ++i) {
        const int position = i - origin;
        if (appends) {
          EXPECT_EQ(inputs.positions.as<std::int32_t>()[i], position);
          slot(group, slots[i]) = extend(position > 0 ? at(position - 1) : 0,
                                         inputs.tokens.as<std::int32_t>()[i], group);
          continue;
        }
        for (; next <= position; ++next) sum += term(at(next), next);
        for (; oldest < first_seen(window, position); ++oldest) sum -= term(at(oldest), oldest);
        rows[i] += sum;
      }
    }
  }
}

void StandIn::recur(int part, const model::Inputs& inputs, std::vector<std::uint64_t>& rows) {
  const model::StateInputs& states = inputs.states;
  const auto requests = static_cast<std::size_t>(states.counts.shape[0]);
  const std::span counts(states.counts.as<std::int32_t>(), requests);
  const auto* reads = states.reads.select(0, part).as<std::int32_t>();
  const auto* writes = states.writes.select(0, part).as<std::int32_t>();
  for (std::size_t request = 0; request < requests; ++request) {
    if (counts[request] == 0) continue;
    for (std::size_t other = 0; other < requests; ++other) {
      if (other == request || counts[other] == 0) continue;
      EXPECT_TRUE(writes[request] != reads[other] && writes[request] != writes[other]);
    }
    const bool is_new = reads[request] == model::StateInputs::none;
    // A block has the state before its drafts, and then that after each.
    const int accepted = states.accepted.as<std::int32_t>()[request];
    std::uint64_t state = is_new ? 0 : cells_.at(reads[request] * frame_cells_ + accepted);
    const int first = states.first_rows.as<std::int32_t>()[request];
    const int firm = first + counts[request] - states.drafts.as<std::int32_t>()[request] - 1;
    std::uint64_t* block = &cells_.at(writes[request] * frame_cells_);
    std::fill_n(block, frame_cells_, 0xBAD);
    for (int i = first; i < first + counts[request]; ++i) {
      state = extend(state, inputs.tokens.as<std::int32_t>()[i], salt_of_part(part));
      rows.at(i) += state;
      if (i >= firm) block[i - firm] = state;
    }
  }
}

StandIn::Reference::Reference(const model::CacheGroups& groups)
    : groups_(groups),
      slots_(groups.paged.size()),
      sums_(groups.paged.size(), {0}),
      state_(groups.state_parts) {}

std::uint64_t StandIn::Reference::row(std::int32_t token) {
  std::uint64_t row = 0;
  for (int part = 0; part < groups_.state_parts; ++part) {
    row += state_[part] = extend(state_[part], token, salt_of_part(part));
  }
  for (int group = 0; group < std::ssize(slots_); ++group) {
    std::vector<std::uint64_t>& slots = slots_[group];
    std::vector<std::uint64_t>& sums = sums_[group];
    const auto position = static_cast<int>(slots.size());
    slots.push_back(extend(slots.empty() ? 0 : slots.back(), token, group));
    sums.push_back(sums.back() + term(slots.back(), position));
    row += sums.back() - sums[first_seen(groups_.paged[group].window, position)];
  }
  return row;
}

}  // namespace octavo::engine
