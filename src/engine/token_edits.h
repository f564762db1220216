#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/submission.h"
#include "ops/sampling.h"

namespace octavo::engine {

/// The tokens whose logits a request's options and history change. It is kept up to date token by
/// token, so that a step only has to copy it. With default options it stays empty.
class TokenEdits {
 public:
  TokenEdits(const SamplingParams& params, std::span<const std::int32_t> prompt);

  std::size_t size() const { return edits_.size(); }
  void count_output(std::int32_t token);
  /// Writes `size()` edits, for the draw that follows `outputs` generated tokens.
  void write(int outputs, ops::TokenEdit* target) const;

 private:
  ops::TokenEdit& edit_of(std::int32_t token);

  bool counts_outputs_;
  int min_tokens_;
  std::size_t num_stops_ = 0;  ///< the first edits are of the tokens that `min_tokens_` forbids
  std::vector<ops::TokenEdit> edits_;
  std::unordered_map<std::int32_t, std::size_t> index_of_;
};

}  // namespace octavo::engine
