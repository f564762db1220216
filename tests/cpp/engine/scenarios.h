#pragma once

// Short ways to set up a simulator, and to judge its answers.

#include <initializer_list>
#include <utility>

#include "engine/simulator.h"

namespace octavo::engine {

inline EngineConfig pool(int num_pages, int budget, int page_size = 16) {
  return {.max_model_len = 1 << 16,
          .max_num_batched_tokens = budget,
          .page_size = page_size,
          .num_pages = num_pages};
}

inline Submission ask(RequestId id, Tokens prompt, int max_tokens) {
  return {id, std::move(prompt), {.seed = id, .max_tokens = max_tokens, .logprobs = 0}};
}

/// With a prompt of its own.
inline Submission ask(RequestId id, int prompt_length, int max_tokens) {
  return ask(id, random_tokens(prompt_length, id), max_tokens);
}

inline void expect_right(Simulator& simulator, std::initializer_list<RequestId> ids) {
  simulator.finish();
  for (const RequestId id : ids) expect_identical(simulator.answer(id), simulator.expected(id));
}

}  // namespace octavo::engine
