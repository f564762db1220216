#pragma once

// Drafts by prompt lookup: what followed a request's last tokens when they occurred before.

#include <cstdint>

#include "core/host_device.h"

namespace octavo::ops {

/// One request's latest tokens, in a ring.
class History {
 public:
  /// `size` is a power of two.
  OCTAVO_HOST_DEVICE History(std::int32_t* ring, int size) : ring_(ring), size_(size) {}

  OCTAVO_HOST_DEVICE std::int32_t& operator[](int position) const {
    return ring_[position & (size_ - 1)];
  }
  /// The first position that the ring still has, of a request with so many tokens.
  OCTAVO_HOST_DEVICE int oldest(int length) const { return length > size_ ? length - size_ : 0; }

 private:
  std::int32_t* ring_;
  int size_;
};

struct NgramRule {
  static constexpr int most_tokens = 64;

  // How many of the last tokens must have occurred before, and how many are compared.
  int shortest = 1;
  int longest = 1;
};

/// The position after the longest earlier occurrence of the last tokens, and after the latest of
/// those that are equally long; or 0 if there is none. For a whole team.
template <class Team>
OCTAVO_HOST_DEVICE int find_ngram(Team team, History history, int length, NgramRule rule) {
  constexpr int position_bits = 25;
  const int oldest = history.oldest(length);
  const std::int32_t last = history[length - 1];
  std::uint32_t best = 0;  // the match's length, and then the position
  for (int next = oldest + 1 + team.rank(); next < length; next += team.size()) {
    if (history[next - 1] != last) continue;
    int matched = 1;
    while (matched < rule.longest && next - matched > oldest &&
           history[next - 1 - matched] == history[length - 1 - matched]) {
      ++matched;
    }
    const std::uint32_t match = static_cast<std::uint32_t>(matched) << position_bits | next;
    if (matched >= rule.shortest && match > best) best = match;
  }
  return static_cast<int>(team.max(best) & ((1U << position_bits) - 1));
}

/// Draft `index` of the tokens from `next` on. Those repeat once they reach the request's end.
OCTAVO_HOST_DEVICE std::int32_t ngram_draft(History history, int length, int next, int index) {
  return history[next + index % (length - next)];
}

}  // namespace octavo::ops
