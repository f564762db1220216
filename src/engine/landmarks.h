#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "core/integer.h"

namespace octavo::engine {

/// The places in one request at which a later request is likely to resume. The end of its answer is
/// one more, which is known only afterwards. All lie between pages.
///
/// A state is saved at each, and the window before each is kept as long as full pages are.
class Landmarks {
 public:
  /// Chat templates rewrite up to this many of a prompt's last tokens in the next turn.
  static constexpr int rewritten_tokens = 48;
  /// Long requests have one about this often.
  static constexpr int period_tokens = 8192;

  Landmarks() = default;
  Landmarks(int prompt_length, int page_size)
      : page_size_(page_size),
        period_(round_up(period_tokens, page_size)),
        // The last token of a prompt always runs, for its logits.
        places_{0, page_start(prompt_length - rewritten_tokens), page_start(prompt_length - 1)} {}

  /// Notes that the request has `shared` tokens in common with an earlier one, but could skip only
  /// `skipped`. Losing no more than a rewritten turn does is not worth a place.
  void note_parting(int shared, int skipped) {
    if (shared - skipped > rewritten_tokens) places_[0] = shared;
  }

  /// Adds a place from which a waiting request will resume.
  void await(int place) {
    const auto next = std::ranges::lower_bound(awaited_, place);
    if (next == awaited_.end() || *next != place) awaited_.insert(next, place);
  }

  /// The first of those after `position`, or the largest int.
  int next_awaited(int position) const {
    const auto next = std::ranges::upper_bound(awaited_, position);
    return next == awaited_.end() ? std::numeric_limits<int>::max() : *next;
  }

  /// The first after `position`, apart from the periodic ones.
  int next(int position) const {
    int next = next_awaited(position);
    for (const int place : places_) next = place > position ? std::min(next, place) : next;
    return next;
  }

  /// The periodic one in the chunk [begin, end), or 0. It is as late in the chunk as can be, so
  /// that ending the chunk there costs no extra step.
  int periodic(int begin, int end) const {
    return begin / period_ == end / period_ ? 0 : page_start(end);
  }

  /// Whether the chunk [begin, end) ends at one.
  bool ends_chunk(int begin, int end) const {
    return next(begin) == end || periodic(begin, end) == end;
  }

 private:
  int page_start(int position) const { return position / page_size_ * page_size_; }

  int page_size_ = 1;
  int period_ = period_tokens;
  std::array<int, 3> places_ = {};
  std::vector<int> awaited_;  ///< rising
};

}  // namespace octavo::engine
