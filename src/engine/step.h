#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "engine/request.h"

namespace octavo::engine {

/// One request's tokens [begin, end) in a step. A decode is a chunk of one token.
///
/// Its rows of logits are consecutive: `scores` for the prompt positions from `first_scored`, then
/// one for position `end - 1` if it `draws`.
struct Chunk {
  std::shared_ptr<Request> request;
  int begin = 0;
  int end = 0;
  int first_row = 0;
  int first_scored = 0;
  int scores = 0;
  bool draws = false;

  int rows() const { return scores + (draws ? 1 : 0); }
  /// Whether it draws under a grammar, for a request that has not ended.
  bool is_constrained() const {
    return draws && request->constraint && request->state != Request::State::finished;
  }
};

struct Step {
  std::vector<Chunk> chunks;
  int tokens = 0;
  int decodes = 0;  ///< of those
  int rows = 0;     ///< of logits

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

}  // namespace octavo::engine
