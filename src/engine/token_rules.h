#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/grammar.h"

// Rules about runs of tokens. Each narrows the masks of another grammar, and is a grammar itself.

namespace octavo::engine {

using TokenRun = std::vector<std::int32_t>;

struct ThoughtBudget {
  int tokens = 0;  ///< the most that may come between an opener and a closer, in all
  TokenRun opener = {};
  TokenRun closer = {};
  bool has_begun = false;  ///< whether the prompt has opened a thought
  /// If set, a thought can only begin the answer, after no tokens but these. A later opener is
  /// then text. If not, thoughts may open anywhere, and share the budget.
  std::optional<std::vector<std::int32_t>> lead_in = {};
};

/// Allows every token, for rules to narrow where a request has no grammar of its own.
std::shared_ptr<const Grammar> any_tokens(int vocab_size);

/// A run's last token is forbidden wherever the answer so far ends with the rest of that run.
std::shared_ptr<const Grammar> without_runs(std::shared_ptr<const Grammar> base,
                                            std::vector<TokenRun> runs);

/// Once the budget is spent, a thought must be closed at the first place where `base` allows it.
std::shared_ptr<const Grammar> with_thought_budget(std::shared_ptr<const Grammar> base,
                                                   ThoughtBudget budget);

}  // namespace octavo::engine
