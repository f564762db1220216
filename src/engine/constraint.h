#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/grammar.h"

namespace octavo::engine {

/// One request's place in its grammar, and the masks for its next draws: one, and one more after
/// each draft.
///
/// From `take` until it is ready again, it belongs to the thread that calls `update`. Only
/// `is_ready`, `is_slow` and the masks' size may be asked meanwhile.
class Constraint {
 public:
  /// Throws `InvalidArgument` if the grammar is bad, or was made for another vocabulary.
  Constraint(std::shared_ptr<const Grammar> grammar, int vocab_size);

  /// Notes that so many drafts were accepted, and the token that was drawn after them. That puts
  /// the masks out of date. `drafts` are those that the next draws will verify.
  void take(int accepted, std::int32_t token, std::span<const std::int32_t> drafts);
  /// Brings the masks up to date.
  void update();

  bool is_ready() const { return is_ready_; }
  /// Whether the last `update` took longer than a quick step does.
  bool is_slow() const { return is_slow_; }
  /// After a draft that the grammar forbids, or that is missing, it means nothing.
  const Mask& mask(int draw) const {
    return masks_[std::min<std::size_t>(draw, masks_.size() - 1)];
  }
  /// Set if the grammar cannot go on before this draw, whose mask then allows no token.
  std::optional<std::string> failure(int draw) const {
    return draw == failed_draw_ ? failure_ : std::nullopt;
  }

 private:
  std::shared_ptr<const Grammar> grammar_;
  std::unique_ptr<Matcher> matcher_;  ///< made late, so that a waiting request holds none
  std::vector<std::unique_ptr<Matcher>> ahead_;  ///< after each of the drafts
  std::vector<Mask> masks_;
  std::optional<std::string> failure_;
  int failed_draw_ = 0;
  std::int32_t token_ = 0;
  std::vector<std::int32_t> drafts_;
  std::atomic<bool> is_ready_ = true;
  std::atomic<bool> is_slow_ = false;
};

}  // namespace octavo::engine
