#include "engine/prompt_shares.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "engine/buckets.h"

namespace octavo::engine {
namespace {

/// The least gets its tokens first. Where a follower waits, a prompt counts as ending.
std::pair<std::int64_t, int> urgency(const std::shared_ptr<Request>& request) {
  const int awaited = request->cache.landmarks.next_awaited(request->scheduled);
  return {request->priority, std::min(request->length(), awaited) - request->scheduled};
}

struct Claims {
  const std::vector<std::shared_ptr<Request>>& by_urgency;
  const Request& first;
  const Pager& pager;

  std::vector<PromptShare> share_out(int budget) const {
    std::vector<PromptShare> shares;
    const int reserved = std::min(pager.runnable(first), budget / 2);
    int spare = budget - reserved;
    for (const auto& request : by_urgency) {
      const int sure = request.get() == &first ? reserved : 0;
      const int extra = std::min(pager.runnable(*request) - sure, spare);
      spare -= extra;
      if (sure + extra > 0) shares.push_back({request, sure + extra});
    }
    return shares;
  }
};

/// The most tokens, up to `most`, that the prompts can add within the latency target.
int paced_budget(int most, const Claims& claims, const Step& step, const EngineConfig& config,
                 const Pacer& pacer) {
  const Work decodes = Work::of(step);
  const int least = std::min(Pacer::least_prompt_tokens, most);
  int sure = least;
  while (sure < most) {
    const int middle = std::midpoint(most, sure);  // rounds up
    Work work = decodes;
    for (const PromptShare& share : claims.share_out(middle)) {
      work.add(share.request->scheduled, share.request->scheduled + share.tokens);
    }
    if (pacer.affords(work)) {
      sure = middle;
    } else {
      most = middle - 1;
    }
  }
  if (!config.device.is_cuda()) return sure;
  // Padding would take as long as tokens do.
  const int unpadded = bucket_within(step.tokens + sure, config.token_budget()) - step.tokens;
  return unpadded >= least ? unpadded : sure;
}

}  // namespace

std::vector<PromptShare> share_among(std::vector<std::shared_ptr<Request>> prompts,
                                     const Step& step, const EngineConfig& config,
                                     const Pager& pager, const std::optional<Pacer>& pacer) {
  if (prompts.empty()) return {};
  const Request& first = *prompts.front();
  std::ranges::stable_sort(prompts, {}, urgency);
  const Claims claims{.by_urgency = prompts, .first = first, .pager = pager};
  // A redraw has no token, but its row counts: a step has no more rows than the budget.
  const int left = config.token_budget() - step.tokens - step.redraws;
  const bool is_paced = pacer && step.decodes > 0;
  return claims.share_out(is_paced ? paced_budget(left, claims, step, config, *pacer) : left);
}

}  // namespace octavo::engine
