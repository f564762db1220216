#pragma once

// What a step does with its seats, as plain code for host and device. A team of threads takes each
// chunk: a GPU's thread block, or one CPU thread.

#include "ops/seats.h"

namespace octavo::ops {

/// The team of the CPU.
struct LoneThread {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}
};

namespace seat_updates {

template <class Team>
OCTAVO_HOST_DEVICE void add_pages(Team team, const SeatedStep& step, const SeatChunk& chunk) {
  for (int group = 0; group < step.seats.groups; ++group) {
    const std::int32_t* pages = step.header->words + chunk.pages_at + group * chunk.new_pages;
    std::int32_t* target = step.seats.table(group, chunk.seat) + chunk.first_new_page;
    for (int i = team.rank(); i < chunk.new_pages; i += team.size()) target[i] = pages[i];
  }
}

template <class Team>
OCTAVO_HOST_DEVICE void list_tokens(Team team, const SeatedStep& step, const SeatChunk& chunk,
                                    int begin) {
  const StepArrays& arrays = step.arrays;
  const std::int32_t* tokens =
      chunk.is_decode ? &step.seats.seats[chunk.seat].token : step.header->words + chunk.prompt_at;
  for (int i = team.rank(); i < chunk.tokens; i += team.size()) {
    const int token = chunk.first_token + i;
    arrays.tokens[token] = tokens[i];
    arrays.positions[token] = begin + i;
    for (int group = 0; group < step.seats.groups; ++group) {
      arrays.slots[group * arrays.slot_stride + token] =
          step.seats.slot(group, chunk.seat, begin + i);
    }
  }
}

template <class Team>
OCTAVO_HOST_DEVICE void list_request(Team team, const SeatedStep& step, const SeatChunk& chunk,
                                     int request, int end) {
  const StepArrays& arrays = step.arrays;
  for (int i = team.rank(); i < 2 * step.seats.state_parts; i += team.size()) {
    arrays.blocks[i * step.seats.count + request] = step.header->words[chunk.states_at + i];
  }
  if (team.rank() != 0) return;
  arrays.query_offsets[request] = chunk.first_token;
  arrays.kv_lengths[request] = end;
  arrays.table_rows[request] = chunk.seat;
  arrays.common_pages[request] = chunk.common_pages;
  arrays.counts[request] = chunk.tokens;
}

template <class Team>
OCTAVO_HOST_DEVICE void list_rows(Team team, const SeatedStep& step, const SeatChunk& chunk,
                                  int end) {
  const StepArrays& arrays = step.arrays;
  for (int i = team.rank(); i < chunk.scores; i += team.size()) {
    const int scored = chunk.first_scored + i;
    SampleRule rule;
    rule.given_token = step.header->words[chunk.prompt_at + scored + 1];
    rule.top_logprobs = chunk.score_alternatives;
    arrays.rows[chunk.first_row + i] = chunk.first_token + scored;
    arrays.rules[chunk.first_row + i] = rule;
  }
  if (!chunk.draws || team.rank() != 0) return;
  const int row = chunk.first_row + chunk.scores;
  SampleRule rule = chunk.rule;
  rule.position = end;
  if (chunk.counts_token) rule.uncounted_token = &step.seats.seats[chunk.seat].token;
  arrays.rows[row] = chunk.tokens > 0 ? chunk.first_token + chunk.tokens - 1 : -1;
  arrays.rules[row] = rule;
}

}  // namespace seat_updates

/// Brings a chunk's seat up to date, and writes its part of the step's arrays.
template <class Team>
OCTAVO_HOST_DEVICE void begin_chunk(Team team, const SeatedStep& step, int index) {
  const SeatChunk chunk = step.header->chunk(index);
  Seat& seat = step.seats.seats[chunk.seat];
  const int begin = chunk.is_decode ? seat.computed : chunk.begin;
  const int end = begin + chunk.tokens;
  seat_updates::add_pages(team, step, chunk);
  team.sync();  // the tables are complete, and every thread has read the seat's length
  if (team.rank() == 0) seat.computed = end;
  seat_updates::list_tokens(team, step, chunk, begin);
  if (chunk.tokens > 0) seat_updates::list_request(team, step, chunk, index, end);
  seat_updates::list_rows(team, step, chunk, end);
}

/// Writes the rest of the step's arrays.
template <class Team>
OCTAVO_HOST_DEVICE void pad_step(Team team, const SeatedStep& step) {
  const StepHeader header = *step.header;
  const StepArrays& arrays = step.arrays;
  for (int i = header.tokens + team.rank(); i < arrays.padded_tokens; i += team.size()) {
    arrays.tokens[i] = arrays.positions[i] = 0;
    for (int group = 0; group < step.seats.groups; ++group) {
      arrays.slots[group * arrays.slot_stride + i] = -1;
    }
  }
  for (int i = header.requests + team.rank(); i <= arrays.padded_requests; i += team.size()) {
    arrays.query_offsets[i] = header.tokens;
    if (i < arrays.padded_requests) arrays.counts[i] = arrays.common_pages[i] = 0;
  }
  SampleRule draws_nothing;
  draws_nothing.given_token = 0;
  for (int i = header.rows + team.rank(); i < header.padded_rows; i += team.size()) {
    arrays.rows[i] = -1;
    arrays.rules[i] = draws_nothing;
  }
}

/// Puts a chunk's sample in its seat.
template <class Team>
OCTAVO_HOST_DEVICE void end_chunk(Team team, const SeatedStep& step, int index) {
  const SeatChunk& chunk = step.header->chunk(index);
  if (!chunk.draws || team.rank() != 0) return;
  const std::int32_t token = step.samples[chunk.first_row + chunk.scores].token;
  step.seats.seats[chunk.seat].token = token == Sample::failed ? 0 : token;
}

}  // namespace octavo::ops
