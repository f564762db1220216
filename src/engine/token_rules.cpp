#include "engine/token_rules.h"

#include <algorithm>
#include <mutex>
#include <span>
#include <utility>

#include "core/check.h"
#include "core/integer.h"

namespace octavo::engine {
namespace {

using Tokens = std::span<const std::int32_t>;
using Bits = std::span<std::uint32_t>;

std::uint32_t bit_of(std::int32_t token) { return 1U << (token % 32); }

bool ends_with(Tokens answer, Tokens run) {
  return answer.size() >= run.size() && std::ranges::equal(answer.last(run.size()), run);
}

void check_run(Tokens run, Bits mask) {
  require(!run.empty(), "engine: a run of tokens is empty");
  for (const std::int32_t token : run) {
    require(token >= 0 && token / 32 < std::ssize(mask), "engine: a run holds token ", token,
            ", which is not in the vocabulary");
  }
}

class AnyTokens final : public Grammar {
 public:
  explicit AnyTokens(int vocab_size) : all_(ceil_div(vocab_size, 32), ~0U) {}

  const Mask& first_mask() const override { return all_; }
  std::unique_ptr<Matcher> start() const override { return std::make_unique<Anything>(); }

 private:
  struct Anything final : Matcher {
    void advance(std::int32_t /*token*/, Bits mask) override { std::ranges::fill(mask, ~0U); }
    std::unique_ptr<Matcher> clone() const override { return std::make_unique<Anything>(); }
  };

  Mask all_;
};

// A rule's `narrow` is called for the empty answer, and then after each token. Each answer has
// its own copy of the rule.

struct ForbiddenRuns {
  void check(Bits mask) const {
    for (const TokenRun& run : *runs) check_run(run, mask);
  }

  void narrow(Tokens answer, Bits mask) const {
    for (const Tokens run : *runs) {
      if (ends_with(answer, run.first(run.size() - 1)))
        mask[run.back() / 32] &= ~bit_of(run.back());
    }
  }

  std::shared_ptr<const std::vector<TokenRun>> runs;
};

struct LimitedThought {
  void check(Bits mask) const {
    check_run(budget.opener, mask);
    check_run(budget.closer, mask);
  }

  void narrow(Tokens answer, Bits mask) {
    if (!answer.empty()) follow(answer);
    if (!is_open || spent < budget.tokens) return;
    const Tokens closer = budget.closer;
    std::size_t written = closer.size() - 1;
    while (!ends_with(answer, closer.first(written))) --written;
    const std::int32_t next = closer[written];
    if ((mask[next / 32] & bit_of(next)) == 0) return;  // such as in the middle of a character
    std::ranges::fill(mask, 0);
    mask[next / 32] = bit_of(next);
  }

  void follow(Tokens answer) {
    if (is_open) {
      is_open = !ends_with(answer, budget.closer);
      // A model whose replies all begin in a thought may write the opener all the same.
      if (is_open && !std::ranges::equal(answer, budget.opener)) ++spent;
      may_open = !budget.lead_in;
    } else if (may_open) {
      is_open = ends_with(answer, budget.opener);
      may_open = !budget.lead_in || std::ranges::count(*budget.lead_in, answer.back()) > 0;
    }
  }

  ThoughtBudget budget;
  bool is_open = false;
  bool may_open = true;
  int spent = 0;
};

template <class Rule>
class Narrowed final : public Grammar {
 public:
  Narrowed(std::shared_ptr<const Grammar> base, Rule rule)
      : base_(std::move(base)), rule_(std::move(rule)) {}

  const Mask& first_mask() const override {
    const std::scoped_lock lock(narrowing_);
    if (first_mask_.empty()) {
      Mask mask = base_->first_mask();
      rule_.check(mask);
      Rule(rule_).narrow({}, mask);
      first_mask_ = std::move(mask);
    }
    return first_mask_;
  }

  std::unique_ptr<Matcher> start() const override {
    return std::make_unique<Follower>(base_->start(), rule_);
  }

 private:
  class Follower final : public Matcher {
   public:
    Follower(std::unique_ptr<Matcher> base, Rule rule)
        : base_(std::move(base)), rule_(std::move(rule)) {}

    void advance(std::int32_t token, Bits mask) override {
      base_->advance(token, mask);
      answer_.push_back(token);
      rule_.narrow(answer_, mask);
    }

    std::unique_ptr<Matcher> clone() const override {
      auto copy = std::make_unique<Follower>(base_->clone(), rule_);
      copy->answer_ = answer_;
      return copy;
    }

   private:
    std::unique_ptr<Matcher> base_;
    Rule rule_;
    TokenRun answer_;
  };

  std::shared_ptr<const Grammar> base_;
  Rule rule_;
  mutable std::mutex narrowing_;
  mutable Mask first_mask_;
};

}  // namespace

std::shared_ptr<const Grammar> any_tokens(int vocab_size) {
  require(vocab_size > 0, "engine: the vocabulary has ", vocab_size, " tokens");
  return std::make_shared<AnyTokens>(vocab_size);
}

std::shared_ptr<const Grammar> without_runs(std::shared_ptr<const Grammar> base,
                                            std::vector<TokenRun> runs) {
  ForbiddenRuns rule{.runs = std::make_shared<std::vector<TokenRun>>(std::move(runs))};
  return std::make_shared<Narrowed<ForbiddenRuns>>(std::move(base), std::move(rule));
}

std::shared_ptr<const Grammar> with_thought_budget(std::shared_ptr<const Grammar> base,
                                                   ThoughtBudget budget) {
  const bool is_open = budget.has_begun;
  LimitedThought rule{.budget = std::move(budget), .is_open = is_open};
  return std::make_shared<Narrowed<LimitedThought>>(std::move(base), std::move(rule));
}

}  // namespace octavo::engine
