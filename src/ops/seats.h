#pragma once

// A running request has a *seat* on the device, which holds its length, its last token and its page
// tables. The host lists a step's chunks, with what has changed in their seats, and the device
// derives the arrays that the model reads. All pointers are to device memory.

#include <cstdint>

#include "core/integer.h"
#include "ops/sampling.h"

namespace octavo::ops {

struct Seat {
  std::int32_t computed;  ///< the tokens that the request has run
  std::int32_t token;     ///< the one that it drew last, or 0 if that failed
};

struct Seats {
  Seat* seats = nullptr;
  std::int32_t* tables = nullptr;  ///< [groups, count, columns] of page ids
  int count = 0;
  int columns = 0;
  int groups = 0;       ///< of pages
  int state_parts = 0;  ///< the frames of one request's state
  Divisor page_size = Divisor();

  OCTAVO_HOST_DEVICE std::int32_t* table(int group, int seat) const {
    return tables + (std::int64_t{group} * count + seat) * columns;
  }

  OCTAVO_HOST_DEVICE std::int64_t slot(int group, int seat, int position) const {
    const std::int64_t page = table(group, seat)[page_size.quotient(position)];
    return page * page_size.value() + page_size.remainder(position);
  }
};

/// One request's part in a step. Its rows of logits are `scores` for a prompt's tokens from
/// `first_scored`, and then one that it draws from.
struct SeatChunk {
  std::int32_t seat = 0;
  std::int32_t first_token = 0;  ///< among the step's
  std::int32_t tokens = 0;       ///< none if it draws from a saved row
  bool is_decode = false;        ///< its position and its token are the seat's
  bool draws = false;
  bool counts_token = false;      ///< its rule's edits lack the seat's token
  std::int32_t begin = 0;         ///< its first position, unless it is a decode
  std::int32_t common_pages = 0;  ///< with the chunk before it

  std::int32_t first_row = 0;
  std::int32_t scores = 0;
  std::int32_t first_scored = 0;        ///< among its own tokens
  std::int32_t score_alternatives = 0;  ///< as `SampleRule::top_logprobs`

  // Its page tables get `new_pages` entries from column `first_new_page` on.
  std::int32_t first_new_page = 0;
  std::int32_t new_pages = 0;

  // Offsets into `StepHeader::words`.
  std::int32_t pages_at = 0;   ///< [groups, new_pages]
  std::int32_t states_at = 0;  ///< [2, state_parts]: the blocks that it reads, and that it writes
  std::int32_t prompt_at = 0;  ///< unless it is a decode: its tokens, and the next if it has one

  SampleRule rule = {};  ///< of its draw, but for the position and the uncounted token
};

/// What the host uploads for a step. The chunks follow it, and those without tokens come last.
struct StepHeader {
  const std::int32_t* words = nullptr;
  std::int32_t chunks = 0;
  std::int32_t requests = 0;  ///< the chunks with tokens
  std::int32_t tokens = 0;
  std::int32_t rows = 0;
  std::int32_t padded_rows = 0;

  OCTAVO_HOST_DEVICE const SeatChunk& chunk(int index) const {
    return reinterpret_cast<const SeatChunk*>(this + 1)[index];
  }
};

static_assert(sizeof(StepHeader) % alignof(SeatChunk) == 0);

/// A step as the model and the sampler read it. Past the step's own tokens, requests and rows, it
/// is padded with entries that write nothing to the cache and draw nothing.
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
  std::int32_t* blocks = nullptr;  ///< [2, state_parts, seats]: the reads, and the writes

  std::int32_t* rows = nullptr;  ///< each one's token, or -1 for a saved row and for padding
  SampleRule* rules = nullptr;
};

struct SeatedStep {
  const StepHeader* header = nullptr;
  Seats seats = {};
  StepArrays arrays = {};
  Sample* samples = nullptr;  ///< one for each row
};

}  // namespace octavo::ops
