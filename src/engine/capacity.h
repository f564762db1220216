#pragma once

#include <algorithm>
#include <cstdint>

#include "core/integer.h"
#include "engine/config.h"
#include "model/cache_layout.h"

namespace octavo::engine {

/// What requests take of a pool of frames, and so what the pool can hold.
class Capacity {
 public:
  Capacity(const EngineConfig& config, model::CacheGroups groups, int frames);

  const model::CacheGroups& groups() const { return groups_; }
  /// The first of a group's pages that a token at or after `position` can see.
  int first_page(int group, int position) const {
    const int window = groups_.paged[group].window;
    return window == 0 || position < window ? 0 : (position - window + 1) / groups_.page_size;
  }
  /// The most pages of a group that one request holds: its window, and room for the chunks ahead.
  int max_pages(int group) const { return max_pages(groups_.paged[group], pages_ahead_); }
  /// The end of the pages that a request of so many tokens holds, if they begin at `first`.
  int end_page(int group, int first, int tokens) const {
    return first + std::min(ceil_div(tokens, groups_.page_size) - first, max_pages(group));
  }

  /// The most frames that a request of so many tokens holds, if it shares none.
  std::int64_t frames_for(std::int64_t tokens) const { return frames_for(tokens, pages_ahead_); }
  /// The frames that a request leaves available if it starts beside others, so that a busy engine
  /// can still save states.
  int headroom() const { return headroom_; }
  /// The longest request that fits. Where none is too long, it is `max_model_len`.
  std::int64_t max_tokens() const;
  /// How many requests of so many tokens fit at once if they share nothing: one in its prompt, and
  /// the others decoding.
  std::int64_t max_requests(std::int64_t tokens) const;

 private:
  int max_pages(const model::PageGroup& group, int pages_ahead) const;
  std::int64_t frames_for(std::int64_t tokens, int pages_ahead) const;

  model::CacheGroups groups_;
  int frames_;
  int max_model_len_;
  int pages_ahead_;
  int headroom_;
};

}  // namespace octavo::engine
