#pragma once

// A running request has a *seat* on the device, which holds its length, its last tokens, its drafts
// and its page tables. The host lists a step's chunks, with what has changed in their seats, and
// the device derives the arrays that the model reads. All pointers are to device memory.

#include <cstdint>

#include "core/integer.h"
#include "ops/ngram.h"
#include "ops/sampling.h"

namespace octavo::ops {

struct Seat {
  std::int32_t computed;  ///< the tokens that the request has run, but for its last step's drafts
  std::int32_t proposed;  ///< the drafts in `tokens`
  std::int32_t passes;    ///< that a drafting model has begun since the last draw
  /// The drafts that its last step accepted, the token that it drew after those, and then the new
  /// drafts. The rest are older tokens. A failed draw leaves 0.
  std::int32_t tokens[2 * max_drafts + 1];
};

struct Seats {
  Seat* seats = nullptr;
  /// [count]: the drafts that each one's last step accepted. Ranks share these by an all-reduce,
  /// which takes floats.
  float* accepted = nullptr;
  std::int32_t* tables = nullptr;  ///< [groups, count, columns] of page ids
  int count = 0;
  int columns = 0;
  int groups = 0;       ///< of pages
  int state_parts = 0;  ///< the frames of one request's state
  Divisor page_size = Divisor();

  std::int32_t* histories = nullptr;  ///< [count, history_size], if drafts are looked up in them
  int history_size = 0;
  NgramRule ngram = {};

  OCTAVO_HOST_DEVICE std::int32_t* table(int group, int seat) const {
    return tables + (std::int64_t{group} * count + seat) * columns;
  }

  OCTAVO_HOST_DEVICE std::int64_t slot(int group, int seat, int position) const {
    const std::int64_t page = table(group, seat)[page_size.quotient(position)];
    return page * page_size.value() + page_size.remainder(position);
  }

  OCTAVO_HOST_DEVICE History history(int seat) const {
    return {histories + std::int64_t{seat} * history_size, history_size};
  }
};

/// One request's part in a step. Its rows of logits are `scores` for a prompt's tokens from
/// `first_scored`, and then, if it draws, one for its last token before the drafts and one for each
/// draft.
struct SeatChunk {
  std::int32_t seat = 0;
  std::int32_t first_token = 0;  ///< among the step's
  std::int32_t tokens = 0;       ///< none if it draws from a saved row
  std::int32_t drafts = 0;       ///< the last of those
  bool is_decode = false;        ///< its position and its tokens are the seat's
  bool draws = false;
  bool has_penalties = false;
  bool is_ahead = false;          ///< its rule's edits lack what the seat's last step drew
  std::int32_t begin = 0;         ///< its first position, unless it is a decode
  std::int32_t common_pages = 0;  ///< with the chunk before it

  std::int32_t first_row = 0;
  std::int32_t scores = 0;
  std::int32_t first_scored = 0;        ///< among its own tokens
  std::int32_t score_alternatives = 0;  ///< as `SampleRule::top_logprobs`

  std::int32_t proposals = 0;       ///< the drafts to make for its next step
  std::int32_t proposer = 0;        ///< its place among the chunks that have any
  std::int32_t proposer_pages = 0;  ///< in common with the one before it among those

  // Its page tables get `new_pages` entries from column `first_new_page` on.
  std::int32_t first_new_page = 0;
  std::int32_t new_pages = 0;
  std::int32_t skipped = 0;  ///< tokens before `begin` that its history lacks

  // Offsets into `StepHeader::words`.
  std::int32_t pages_at = 0;   ///< [groups, new_pages]
  std::int32_t states_at = 0;  ///< [2, state_parts]: the blocks that it reads, and that it writes
  /// Unless it is a decode: its tokens, after the skipped ones and before the prompt's next.
  std::int32_t prompt_at = 0;

  SampleRule rule = {};         ///< of its draws, but for the position and the uncounted tokens
  std::int32_t mask_words = 0;  ///< if a grammar gives each draw its own `allowed`: their stride

  /// Of the step's tokens, the one whose row is the first to draw.
  OCTAVO_HOST_DEVICE int drawing_token() const { return first_token + tokens - drafts - 1; }
};

/// What the host uploads for a step. The chunks follow it, and those without tokens come last.
struct StepHeader {
  const std::int32_t* words = nullptr;
  std::int32_t chunks = 0;
  std::int32_t requests = 0;  ///< the chunks with tokens
  std::int32_t proposers = 0;
  std::int32_t tokens = 0;
  std::int32_t rows = 0;
  std::int32_t padded_rows = 0;

  OCTAVO_HOST_DEVICE const SeatChunk& chunk(int index) const {
    return reinterpret_cast<const SeatChunk*>(this + 1)[index];
  }
};

static_assert(sizeof(StepHeader) % alignof(SeatChunk) == 0);

/// A batch as a model and the sampler see it. Past its own tokens, requests and rows, it is padded
/// with entries that write nothing to the cache and draw nothing.
struct StepArrays {
  int padded_tokens = 0;
  int padded_requests = 0;

  std::int32_t* tokens = nullptr;
  std::int32_t* positions = nullptr;
  std::int64_t* slots = nullptr;  ///< [groups, tokens], with rows `slot_stride` apart
  std::int64_t slot_stride = 0;

  // As in `attention::DeviceBatch`.
  std::int32_t* query_offsets = nullptr;
  std::int32_t* kv_lengths = nullptr;
  std::int32_t* table_rows = nullptr;
  std::int32_t* common_pages = nullptr;
  // With `query_offsets`, as in `DeltaRequests`.
  std::int32_t* counts = nullptr;
  std::int32_t* drafts = nullptr;
  std::int32_t* accepted = nullptr;
  std::int32_t* blocks = nullptr;  ///< [2, state_parts, seats]: the reads, and the writes

  std::int32_t* rows = nullptr;  ///< each one's token, or -1 for a saved row and for padding
  SampleRule* rules = nullptr;
  Sample* samples = nullptr;
};

struct SeatedStep {
  const StepHeader* header = nullptr;
  Seats seats = {};
  StepArrays arrays = {};
};

/// A pass of a drafting model after a step, which adds a draft to each proposer's seat.
struct DraftPass {
  SeatedStep step = {};
  StepArrays arrays = {};  ///< the pass's own; there is a request and a row for each proposer
  bool is_first = false;
  /// How many of a seat's last tokens it runs. With none, its rows are among the step's tokens.
  int width = 1;
  int lag = 0;  ///< the model runs a token at its position less this
};

}  // namespace octavo::ops
