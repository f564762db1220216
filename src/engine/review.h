#pragma once

#include <cstdint>

namespace octavo::engine {

/// Says which rounds of scheduling judge waiting requests afresh: those around a change, and then
/// fewer and fewer, since what running requests hold also varies a little from step to step.
class Review {
 public:
  bool is_on() const { return is_on_; }

  void begin_round(std::int64_t steps) {
    steps_ = steps;
    is_on_ = steps >= next_;
    if (is_on_) next_ = steps + 1 + (steps - changed_at_) / 2;
  }

  /// Turns it on for the rest of this round, and for the next.
  void note_change() {
    is_on_ = true;
    changed_at_ = next_ = steps_;
  }

 private:
  bool is_on_ = true;
  // Counts of steps: when this round began, at the last change, and at the next review.
  std::int64_t steps_ = 0;
  std::int64_t changed_at_ = 0;
  std::int64_t next_ = 0;
};

}  // namespace octavo::engine
