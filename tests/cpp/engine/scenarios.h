#pragma once

// Short ways to set up a simulator, and to judge its answers.

#include <initializer_list>
#include <utility>

#include "engine/simulator.h"

namespace octavo::engine {

inline const model::CacheGroups full_only{.page_size = 16, .paged = {{}}};
inline const model::CacheGroups windowed{.page_size = 16, .paged = {{0, 4}, {100, 1}}};
inline const model::CacheGroups recurrent{.page_size = 16, .paged = {{0, 4}}, .state_parts = 3};
inline const model::CacheGroups all_kinds{
    .page_size = 16, .paged = {{0, 4}, {100, 1}}, .state_parts = 3};

inline Tokens operator+(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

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

/// The tokens that `id` has in `step`.
inline int share_of(RequestId id, const Step& step) {
  for (const Chunk& chunk : step.chunks) {
    if (chunk.request->id == id) return chunk.end - chunk.begin;
  }
  return 0;
}

inline void expect_right(Simulator& simulator, std::initializer_list<RequestId> ids) {
  simulator.finish();
  for (const RequestId id : ids) expect_identical(simulator.answer(id), simulator.expected(id));
}

/// Runs one request to its end, checks its answer, and returns the tokens that it skipped.
inline int skipped(Simulator& simulator, RequestId id, const Tokens& prompt, int max_tokens = 1) {
  simulator.add(ask(id, prompt, max_tokens));
  expect_right(simulator, {id});
  return simulator.answer(id).num_cached_tokens;
}

}  // namespace octavo::engine
