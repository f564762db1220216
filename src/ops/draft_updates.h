#pragma once

// What happens to a seat after the sampler: its drafts are verified, and new ones are proposed.
// Like ops/seat_updates.h, this is plain code for a team of threads on host or device.

#include "ops/seat_updates.h"

namespace octavo::ops {

/// Notes each draw's draft beside it, and puts the draws that stand in the seat. For one thread.
OCTAVO_HOST_DEVICE void verify_drafts(const SeatedStep& step, const SeatChunk& chunk, int index) {
  Seat& seat = step.seats.seats[chunk.seat];
  Sample* draws = step.arrays.samples + chunk.first_row + chunk.scores;
  const int proposed = chunk.is_decode && chunk.tokens > 0 ? seat.proposed : 0;
  const int first_draft = proposed > 0 ? step.arrays.accepted[index] + 1 : 0;
  for (int i = 0; i <= chunk.drafts; ++i) {
    draws[i].draft = i < proposed ? seat.tokens[first_draft + i] : Sample::no_draft;
  }
  const int accepted = count_accepted(draws, chunk.drafts);
  for (int i = 0; i <= accepted; ++i) seat.tokens[i] = runnable_token(draws[i]);
  step.seats.accepted[chunk.seat] = static_cast<float>(accepted);
  seat.proposed = 0;
}

/// Adds the seat's new tokens to its history, and looks there for its next drafts.
template <class Team>
OCTAVO_HOST_DEVICE void propose_ngram(Team team, const Seats& seats, const SeatChunk& chunk) {
  Seat& seat = seats.seats[chunk.seat];
  const History history = seats.history(chunk.seat);
  const int drawn = static_cast<int>(seats.accepted[chunk.seat]) + 1;
  const int length = seat.computed + drawn;
  for (int i = team.rank(); i < drawn; i += team.size())
    history[seat.computed + i] = seat.tokens[i];
  if (chunk.proposals == 0) return;
  team.sync();  // the history is complete
  const int next = find_ngram(team, history, length, seats.ngram);
  if (next == 0) return;
  for (int i = team.rank(); i < chunk.proposals; i += team.size()) {
    seat.tokens[drawn + i] = ngram_draft(history, length, next, i);
  }
  if (team.rank() == 0) seat.proposed = chunk.proposals;
}

/// `Ops::end_step`, for one chunk.
template <class Team>
OCTAVO_HOST_DEVICE void end_chunk(Team team, const SeatedStep& step, int index) {
  const SeatChunk& chunk = step.header->chunk(index);
  if (!chunk.draws) return;
  if (team.rank() == 0) verify_drafts(step, chunk, index);
  if (step.seats.histories == nullptr) return;
  team.sync();  // the seat has its new tokens
  propose_ngram(team, step.seats, chunk);
}

/// `Ops::list_next_tokens`, for one chunk.
template <class Team>
OCTAVO_HOST_DEVICE void list_next_tokens(Team team, const SeatedStep& step, int index,
                                         std::int32_t* out) {
  const SeatChunk& chunk = step.header->chunk(index);
  const int known = chunk.draws ? chunk.tokens - chunk.drafts - 1 : chunk.tokens;
  const Sample* draws = step.arrays.samples + chunk.first_row + chunk.scores;
  for (int i = team.rank(); i < chunk.tokens; i += team.size()) {
    out[chunk.first_token + i] =
        i < known ? step.header->words[chunk.prompt_at + i + 1] : runnable_token(draws[i - known]);
  }
}

/// The rule of a seat's next draft. It has the noise of the draw that will verify it.
OCTAVO_HOST_DEVICE SampleRule draft_rule(const SeatChunk& chunk, const Seat& seat, int tokens) {
  SampleRule rule = chunk.rule;
  rule.position = seat.computed + tokens;
  rule.uncounted = seat.tokens;
  rule.num_uncounted = chunk.has_penalties ? tokens : 0;
  if (chunk.mask_words > 0) rule.allowed = nullptr;  // a grammar's masks come later
  rule.top_logprobs = -1;
  return rule;
}

/// `Ops::begin_pass`, for one chunk and one thread. A chunk that has all its proposals repeats its
/// last pass, and writes nothing to the cache.
OCTAVO_HOST_DEVICE void begin_proposal(const DraftPass& pass, const SeatChunk& chunk) {
  if (chunk.proposals == 0) return;
  const Seats& seats = pass.step.seats;
  const StepArrays& arrays = pass.arrays;
  Seat& seat = seats.seats[chunk.seat];
  seat.passes = pass.is_first ? 1 : seat.passes + 1;
  const bool is_wanted = seat.passes <= chunk.proposals;
  const int accepted = static_cast<int>(seats.accepted[chunk.seat]);
  const int tokens = accepted + (is_wanted ? seat.passes : chunk.proposals);  // in the seat
  const int last_run = chunk.drawing_token() + accepted;  // the step's, of those that stand
  const int end = seat.computed + tokens - pass.lag;

  const int request = chunk.proposer;
  for (int age = 1; age <= pass.width; ++age) {
    const int i = (request + 1) * pass.width - age;
    arrays.tokens[i] = age == 1 ? seat.tokens[tokens - 1] : pass.step.arrays.tokens[last_run];
    arrays.positions[i] = end - age;
    for (int group = 0; group < seats.groups; ++group) {
      arrays.slots[group * arrays.slot_stride + i] =
          is_wanted ? seats.slot(group, chunk.seat, end - age) : -1;
    }
  }
  arrays.query_offsets[request] = request * pass.width;
  arrays.kv_lengths[request] = end;
  arrays.table_rows[request] = chunk.seat;
  arrays.common_pages[request] = chunk.proposer_pages;
  arrays.rows[request] = pass.width > 0 ? (request + 1) * pass.width - 1 : last_run;
  arrays.rules[request] = draft_rule(chunk, seat, tokens);
}

/// The rest of `Ops::begin_pass`.
template <class Team>
OCTAVO_HOST_DEVICE void pad_pass(Team team, const DraftPass& pass) {
  const int proposers = pass.step.header->proposers;
  pad_arrays(team, pass.arrays, pass.step.seats.groups,
             {proposers * pass.width, proposers, proposers, pass.arrays.padded_requests});
}

/// `Ops::end_pass`, for one chunk and one thread.
OCTAVO_HOST_DEVICE void end_proposal(const DraftPass& pass, const SeatChunk& chunk) {
  Seat& seat = pass.step.seats.seats[chunk.seat];
  if (chunk.proposals == 0 || seat.passes > chunk.proposals) return;
  const int accepted = static_cast<int>(pass.step.seats.accepted[chunk.seat]);
  seat.tokens[accepted + seat.passes] = runnable_token(pass.arrays.samples[chunk.proposer]);
  seat.proposed = seat.passes;
}

}  // namespace octavo::ops
