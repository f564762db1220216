#include "engine/constraint.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <utility>

#include "core/check.h"
#include "core/integer.h"

namespace octavo::engine {
namespace {

constexpr std::chrono::milliseconds slow_update(10);

bool allows(const Mask& mask, std::int32_t token) {
  return ((mask[token / 32] >> (token % 32)) & 1) != 0;
}

}  // namespace

Constraint::Constraint(std::shared_ptr<const Grammar> grammar, int vocab_size)
    : grammar_(std::move(grammar)), masks_{grammar_->first_mask()} {
  require(std::ssize(mask(0)) == ceil_div(vocab_size, 32), "engine.add: the grammar's masks have ",
          32 * mask(0).size(), " bits, but the vocabulary has ", vocab_size, " tokens");
}

void Constraint::take(int accepted, std::int32_t token, std::span<const std::int32_t> drafts) {
  if (accepted > 0) matcher_ = std::move(ahead_[accepted - 1]);
  token_ = token;
  drafts_.assign(drafts.begin(), drafts.end());
  masks_.resize(std::max(masks_.size(), 1 + drafts.size()), Mask(mask(0).size()));
  is_ready_ = false;
}

void Constraint::update() {
  const auto start = std::chrono::steady_clock::now();
  ahead_.clear();
  failure_.reset();
  int draw = 0;
  try {
    if (!matcher_) matcher_ = grammar_->start();
    matcher_->advance(token_, masks_[0]);
    for (const std::int32_t draft : drafts_) {
      if (!allows(masks_[draw], draft)) break;
      ahead_.push_back((ahead_.empty() ? matcher_ : ahead_.back())->clone());
      ahead_.back()->advance(draft, masks_[++draw]);
    }
  } catch (const std::exception& error) {
    failure_ = concat("engine: the grammar cannot go on: ", error.what());
    failed_draw_ = draw;
    std::ranges::fill(masks_[draw], 0);
  }
  is_slow_ = std::chrono::steady_clock::now() - start > slow_update;
  is_ready_ = true;
}

}  // namespace octavo::engine
