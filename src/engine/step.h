#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "engine/frame_pool.h"
#include "engine/request.h"
#include "ops/seats.h"

namespace octavo::engine {

/// One request's tokens [begin, end) in a step. A decode is a chunk of one token and its drafts.
/// If the request has drafts in the step before, its range is the one in which all are accepted;
/// the device moves it back by those that were not.
///
/// Its rows of logits are consecutive: `scores` for the prompt positions from `first_scored`, then,
/// if it `draws`, one for each draft and one more. A chunk of no tokens draws from a saved row.
struct Chunk {
  std::shared_ptr<Request> request;
  int seat = 0;
  bool is_decode = false;  ///< the device knows its tokens, and the host may not
  int unknown = 0;         ///< the placeholders before it, for draws of the step in flight
  int begin = 0;
  int end = 0;
  int drafts = 0;     ///< the last of its tokens
  int proposed = 0;   ///< the drafts that its seat was asked for
  int proposals = 0;  ///< the drafts to make for its next step
  int skipped = 0;    ///< the tokens before it that its seat's history lacks
  int first_row = 0;
  int first_scored = 0;
  int scores = 0;
  bool draws = false;
  bool saves_row = false;  ///< its mask was late, so its seat keeps its last row for a later step
  // The entries of its page tables that its seat lacks.
  int first_new_page = 0;
  int new_pages = 0;
  // A frame for each part of the state, until the step is prepared. None is read for zeros.
  std::span<const FrameId> state_read = {};
  std::span<const FrameId> state_written = {};

  int tokens() const { return end - begin; }
  int rows() const { return scores + (draws ? 1 + drafts : 0); }
  /// Whether `end` is sure to be its request's length in the cache afterwards.
  bool is_exact() const { return drafts == 0 && unknown <= 1; }
  /// Whether it draws under a grammar, for a request that has not ended.
  bool is_constrained() const {
    return draws && request->constraint && request->state != Request::State::finished;
  }
};

struct Step {
  std::vector<Chunk> chunks;
  int tokens = 0;
  int decodes = 0;    ///< of those, with their drafts
  int drafts = 0;     ///< of those
  int proposers = 0;  ///< chunks with proposals
  int passes = 0;     ///< of a drafting model: the most proposals of any
  int rows = 0;       ///< of logits
  int redraws = 0;    ///< chunks of no tokens

  int prompt_tokens() const { return tokens - decodes; }
  bool empty() const { return chunks.empty(); }
  bool is_constrained() const { return std::ranges::any_of(chunks, &Chunk::is_constrained); }
  /// False once all its requests have ended.
  bool is_wanted() const {
    return std::ranges::any_of(chunks, [](const Chunk& chunk) {
      return chunk.request->state != Request::State::finished;
    });
  }
};

/// What the device returns for a step.
struct StepResults {
  std::span<const ops::Sample> samples = {};  ///< one for each row
  /// After a step with proposals and a grammar, whose masks must follow the new drafts.
  std::span<const ops::Seat> seats = {};
};

}  // namespace octavo::engine
