#include "engine/capacity.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "core/integer.h"

namespace octavo::engine {
namespace {

/// Past its window, a decode needs the page that it fills and the next.
constexpr int decode_pages = 2;
/// The most of the pool that one prompt takes for its chunks, beyond its windows. In a small pool
/// it runs in shorter chunks, which leaves room for a longer request.
constexpr double chunk_share = 0.25;
/// One for a save in each step in flight, and one more that saving leaves to pages.
constexpr int spare_states = 3;

/// A window moves on when a step is committed, so it must reach over the two steps in flight.
int choose_pages_ahead(const EngineConfig& config, const model::CacheGroups& groups, int frames) {
  if (!config.enable_chunked_prefill) {
    return ceil_div(config.max_model_len, groups.page_size) + decode_pages;
  }
  double frames_per_page = 0;
  for (const model::PageGroup& group : groups.paged) {
    if (group.window > 0) frames_per_page += 1.0 / group.pages_per_frame;
  }
  int pages = ceil_div(2 * config.token_budget(), groups.page_size) + 1;
  if (pages * frames_per_page > chunk_share * frames) {
    pages = static_cast<int>(chunk_share * frames / frames_per_page);
  }
  return std::max(pages, decode_pages);
}

}  // namespace

Capacity::Capacity(const EngineConfig& config, model::CacheGroups groups, int frames)
    : groups_(std::move(groups)),
      frames_(frames),
      max_model_len_(config.max_model_len),
      pages_ahead_(choose_pages_ahead(config, groups_, frames)),
      headroom_(config.enable_prefix_caching ? spare_states * groups_.state_parts : 0) {}

int Capacity::max_pages(const model::PageGroup& group, int pages_ahead) const {
  if (group.window == 0) return std::numeric_limits<int>::max();
  return ceil_div(group.window - 1, groups_.page_size) + pages_ahead;
}

std::int64_t Capacity::frames_for(std::int64_t tokens, int pages_ahead) const {
  const std::int64_t pages = ceil_div(tokens, groups_.page_size);
  std::int64_t frames = groups_.state_parts;
  for (const model::PageGroup& group : groups_.paged) {
    const std::int64_t all = ceil_div(pages, group.pages_per_frame);
    // A window may begin at the last page of a frame.
    const std::int64_t after_first = std::int64_t{max_pages(group, pages_ahead)} - 1;
    frames += std::min(all, 1 + ceil_div(after_first, group.pages_per_frame));
  }
  return frames;
}

std::int64_t Capacity::max_tokens() const {
  std::int64_t most = std::int64_t{std::numeric_limits<int>::max()} * groups_.page_size;
  const bool keeps_all = groups_.paged.front().window == 0;
  if (!keeps_all) most = max_model_len_;
  std::int64_t sure = 0;
  while (sure < most) {
    const std::int64_t middle = std::midpoint(most, sure);  // rounds up
    if (frames_for(middle) <= frames_) {
      sure = middle;
    } else {
      most = middle - 1;
    }
  }
  return sure;
}

std::int64_t Capacity::max_requests(std::int64_t tokens) const {
  const std::int64_t left = frames_ - frames_for(tokens);
  return left < 0
             ? 0
             : 1 + std::max<std::int64_t>(left - headroom_, 0) / frames_for(tokens, decode_pages);
}

}  // namespace octavo::engine
