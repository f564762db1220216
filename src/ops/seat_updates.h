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
  static std::uint32_t max(std::uint32_t value) { return value; }
};

/// A token that a model can run, in place of a failed one.
OCTAVO_HOST_DEVICE std::int32_t runnable_token(const Sample& sample) {
  return sample.token == Sample::failed ? 0 : sample.token;
}

/// The part of some `StepArrays` that is in use, and the rows to pad to.
struct StepExtent {
  int tokens;
  int requests;
  int rows;
  int padded_rows;
};

template <class Team>
OCTAVO_HOST_DEVICE void pad_arrays(Team team, const StepArrays& arrays, int groups,
                                   StepExtent used) {
  for (int i = used.tokens + team.rank(); i < arrays.padded_tokens; i += team.size()) {
    arrays.tokens[i] = arrays.positions[i] = 0;
    for (int group = 0; group < groups; ++group) arrays.slots[group * arrays.slot_stride + i] = -1;
  }
  for (int i = used.requests + team.rank(); i <= arrays.padded_requests; i += team.size()) {
    arrays.query_offsets[i] = used.tokens;
    if (i < arrays.padded_requests) arrays.counts[i] = arrays.common_pages[i] = 0;
  }
  SampleRule draws_nothing;
  draws_nothing.given_token = 0;
  for (int i = used.rows + team.rank(); i < used.padded_rows; i += team.size()) {
    arrays.rows[i] = -1;
    arrays.rules[i] = draws_nothing;
  }
}

/// `Ops::begin_step`, for one chunk after another.
template <class Team>
class ChunkStart {
 public:
  OCTAVO_HOST_DEVICE ChunkStart(Team team, const SeatedStep& step, int index)
      : team_(team),
        seats_(step.seats),
        arrays_(step.arrays),
        words_(step.header->words),
        chunk_(step.header->chunk(index)),
        seat_(seats_.seats[chunk_.seat]),
        index_(index),
        // A draw from a saved row replaces the one that its seat took last.
        accepted_(chunk_.is_decode && chunk_.tokens > 0
                      ? static_cast<int>(seats_.accepted[chunk_.seat])
                      : 0),
        begin_(chunk_.is_decode ? seat_.computed + accepted_ : chunk_.begin) {}

  /// Brings the seat up to date, and writes the chunk's part of the step's arrays.
  OCTAVO_HOST_DEVICE void run() const {
    add_pages();
    team_.sync();  // the tables are complete, and every thread has read the seat's length
    if (team_.rank() == 0) {
      seat_.computed = computed();
      seats_.accepted[chunk_.seat] = 0;
    }
    if (seats_.histories != nullptr && !chunk_.is_decode) remember_prompt();
    list_tokens();
    if (chunk_.tokens > 0) list_request();
    list_scores();
    if (chunk_.draws) list_draws();
  }

 private:
  OCTAVO_HOST_DEVICE int computed() const { return begin_ + chunk_.tokens - chunk_.drafts; }
  OCTAVO_HOST_DEVICE const std::int32_t* prompt() const { return words_ + chunk_.prompt_at; }

  OCTAVO_HOST_DEVICE void add_pages() const {
    for (int group = 0; group < seats_.groups; ++group) {
      const std::int32_t* pages = words_ + chunk_.pages_at + group * chunk_.new_pages;
      std::int32_t* target = seats_.table(group, chunk_.seat) + chunk_.first_new_page;
      for (int i = team_.rank(); i < chunk_.new_pages; i += team_.size()) target[i] = pages[i];
    }
  }

  OCTAVO_HOST_DEVICE void remember_prompt() const {
    const History history = seats_.history(chunk_.seat);
    const int first = history.oldest(chunk_.skipped + chunk_.tokens) - chunk_.skipped;
    for (int i = first + team_.rank(); i < chunk_.tokens; i += team_.size()) {
      history[begin_ + i] = prompt()[i];
    }
  }

  OCTAVO_HOST_DEVICE void list_tokens() const {
    const std::int32_t* tokens = chunk_.is_decode ? seat_.tokens + accepted_ : prompt();
    for (int i = team_.rank(); i < chunk_.tokens; i += team_.size()) {
      const int token = chunk_.first_token + i;
      arrays_.tokens[token] = tokens[i];
      arrays_.positions[token] = begin_ + i;
      for (int group = 0; group < seats_.groups; ++group) {
        arrays_.slots[group * arrays_.slot_stride + token] =
            seats_.slot(group, chunk_.seat, begin_ + i);
      }
    }
  }

  OCTAVO_HOST_DEVICE void list_request() const {
    for (int i = team_.rank(); i < 2 * seats_.state_parts; i += team_.size()) {
      arrays_.blocks[i * seats_.count + index_] = words_[chunk_.states_at + i];
    }
    if (team_.rank() != 0) return;
    arrays_.query_offsets[index_] = chunk_.first_token;
    arrays_.kv_lengths[index_] = begin_ + chunk_.tokens;
    arrays_.table_rows[index_] = chunk_.seat;
    arrays_.common_pages[index_] = chunk_.common_pages;
    arrays_.counts[index_] = chunk_.tokens;
    arrays_.drafts[index_] = chunk_.drafts;
    arrays_.accepted[index_] = accepted_;
  }

  OCTAVO_HOST_DEVICE void list_scores() const {
    for (int i = team_.rank(); i < chunk_.scores; i += team_.size()) {
      SampleRule rule;
      rule.given_token = prompt()[chunk_.first_scored + i + 1];
      rule.top_logprobs = chunk_.score_alternatives;
      arrays_.rows[chunk_.first_row + i] = chunk_.first_token + chunk_.first_scored + i;
      arrays_.rules[chunk_.first_row + i] = rule;
    }
  }

  /// Draw i is the one that plain decoding would make if the drafts before it were right.
  OCTAVO_HOST_DEVICE void list_draws() const {
    const int drawn = accepted_ + 1;
    const int counted = chunk_.is_ahead ? 0 : drawn;
    for (int i = team_.rank(); i <= chunk_.drafts; i += team_.size()) {
      SampleRule rule = chunk_.rule;
      rule.position = computed() + i;
      rule.allowed += i * chunk_.mask_words;
      rule.uncounted = seat_.tokens + counted;
      rule.num_uncounted = chunk_.has_penalties ? drawn + i - counted : 0;
      const int row = chunk_.first_row + chunk_.scores + i;
      arrays_.rows[row] = chunk_.tokens > 0 ? chunk_.drawing_token() + i : -1;
      arrays_.rules[row] = rule;
    }
  }

  Team team_;
  const Seats& seats_;
  const StepArrays& arrays_;
  const std::int32_t* words_;
  SeatChunk chunk_;
  Seat& seat_;
  int index_;
  int accepted_;  ///< by the seat's last step
  int begin_;
};

/// The rest of `Ops::begin_step`.
template <class Team>
OCTAVO_HOST_DEVICE void pad_step(Team team, const SeatedStep& step) {
  const StepHeader header = *step.header;
  pad_arrays(team, step.arrays, step.seats.groups,
             {header.tokens, header.requests, header.rows, header.padded_rows});
}

}  // namespace octavo::ops
