#pragma once

// From a router's logits to rows that are sorted by expert.

#include <cstdint>
#include <span>

#include "ops/routing.h"

namespace octavo::ops::cpu {

/// Writes one token's `top_k` experts and their weights. `bias` may be null.
void choose_experts(const RoutingRule& rule, std::span<const float> logits, const float* bias,
                    std::int32_t* experts, float* weights);

/// Replaces each choice of an expert by its place among the sorted rows, and leaves negative ones
/// alone. Writes one group for each expert that was chosen, and returns their number.
std::int32_t sort_choices(std::span<std::int32_t> choices, RowGroup* groups);

}  // namespace octavo::ops::cpu
