#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/config.h"
#include "engine/pacer.h"
#include "engine/pager.h"
#include "engine/step.h"

namespace octavo::engine {

/// The tokens that one prompt gets in a step.
struct PromptShare {
  std::shared_ptr<Request> request;
  int tokens = 0;
};

/// Shares out what a step has left after its decodes. `prompts` are in the queue's order.
///
/// The first is sure of half, so it cannot starve. The rest goes by priority and then shortest
/// first, so that no prompt waits out a long one.
std::vector<PromptShare> share_among(std::vector<std::shared_ptr<Request>> prompts,
                                     const Step& step, const EngineConfig& config,
                                     const Pager& pager, const std::optional<Pacer>& pacer);

}  // namespace octavo::engine
