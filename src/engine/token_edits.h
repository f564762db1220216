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

  std::size_t size() const { return biases_.edits().size() + own_.size(); }
  void count_output(std::int32_t token);
  /// Writes `size()` edits.
  void write(ops::TokenEdit* target) const;

 private:
  /// It is made if there is none.
  ops::TokenEdit& edit_of(std::int32_t token);

  bool counts_outputs_;
  Biases biases_;  ///< written first, and shared with other requests
  std::unordered_map<std::size_t, ops::TokenEdit> changed_biases_;  ///< by place
  std::vector<ops::TokenEdit> own_;                                 ///< of tokens without a bias
  std::unordered_map<std::int32_t, std::size_t> index_in_own_;
};

}  // namespace octavo::engine
