#include "engine/constraint.h"

#include <chrono>
#include <exception>
#include <utility>

#include "core/check.h"
#include "core/integer.h"

namespace octavo::engine {
namespace {

constexpr std::chrono::milliseconds slow_update(10);

}  // namespace

Constraint::Constraint(std::shared_ptr<const Grammar> grammar, int vocab_size)
    : grammar_(std::move(grammar)), mask_(grammar_->first_mask()) {
  require(std::ssize(mask_) == ceil_div(vocab_size, 32), "engine.add: the grammar's masks have ",
          32 * mask_.size(), " bits, but the vocabulary has ", vocab_size, " tokens");
}

void Constraint::take(std::int32_t token) {
  token_ = token;
  is_ready_ = false;
}

void Constraint::update() {
  const auto start = std::chrono::steady_clock::now();
  try {
    if (!matcher_) matcher_ = grammar_->start();
    matcher_->advance(token_, mask_);
  } catch (const std::exception& error) {
    failure_ = concat("engine: the grammar cannot go on: ", error.what());
  }
  is_slow_ = std::chrono::steady_clock::now() - start > slow_update;
  is_ready_ = true;
}

}  // namespace octavo::engine
