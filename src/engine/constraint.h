#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "engine/grammar.h"

namespace octavo::engine {

/// One request's place in its grammar, and the mask for its next draw.
///
/// From `take` until it is ready again, it belongs to the thread that calls `update`. Only
/// `is_ready`, `is_slow` and the mask's size may be asked meanwhile.
class Constraint {
 public:
  /// Throws `InvalidArgument` if the grammar is bad, or was made for another vocabulary.
  Constraint(std::shared_ptr<const Grammar> grammar, int vocab_size);

  /// Notes the token that was drawn, which puts the mask out of date.
  void take(std::int32_t token);
  /// Brings the mask up to date.
  void update();

  bool is_ready() const { return is_ready_; }
  /// Whether the last `update` took longer than a quick step does.
  bool is_slow() const { return is_slow_; }
  const Mask& mask() const { return mask_; }
  /// Set if the grammar cannot go on. The mask then means nothing.
  const std::optional<std::string>& failure() const { return failure_; }

 private:
  std::shared_ptr<const Grammar> grammar_;
  std::unique_ptr<Matcher> matcher_;  ///< made late, so that a waiting request holds none
  Mask mask_;
  std::optional<std::string> failure_;
  std::int32_t token_ = 0;
  std::atomic<bool> is_ready_ = true;
  std::atomic<bool> is_slow_ = false;
};

}  // namespace octavo::engine
