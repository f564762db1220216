#pragma once

// Routing on a GPU: how a step's rows are grouped, and the kernels that do it.

#include <algorithm>
#include <cstdint>

#include "core/integer.h"
#include "ops/cuda/costs.h"
#include "ops/cuda/gemm.h"
#include "ops/ops.h"

namespace octavo::ops::cuda {

/// A choice's place among its expert's rows must fit a word beside the expert.
constexpr std::int64_t max_routed_tokens = (std::int64_t{1} << 31) / max_experts - 1;

/// The shape of a step's sorted rows. It depends on the number of tokens alone, so that a graph can
/// replay it whatever the router chooses.
struct Grouping {
  static constexpr int tallest = 128;

  static Grouping of(std::int64_t tokens, int top_k, int experts) {
    const std::int64_t choices = tokens * top_k;
    int height = 16;
    for (const int mean : h100.mean_rows_of_groups) {
      if (tokens > height && choices > std::int64_t{mean} * experts) height *= 2;
    }
    // The tiled GEMM writes 16 rows at a time. Any GEMM copies scales in runs of 16 bytes.
    const int alignment = height == tallest ? 16 : row_multiple;
    const std::int64_t reached = std::min<std::int64_t>(choices, experts);
    return {.height = height,
            .alignment = alignment,
            .max_groups = static_cast<int>(reached + (choices - reached) / height),
            .rows = round_up(choices + reached * (alignment - 1), alignment)};
  }

  int height;     ///< the most rows in a group
  int alignment;  ///< of each expert's first row
  int max_groups;
  std::int64_t rows;  ///< the most that the groups span
};

struct Route {
  RoutingRule rule;
  int experts;
  Grouping grouping;
  RoutedTokens tokens;
  const float* logits;      ///< [tokens, experts]
  const float* logit_bias;  ///< optional, as is the next; the logits include it
  const float* choice_bias;
  const float* expert_factors;  ///< optional
  const float* router_gains;    ///< optional, and only read by `norm_and_route`
  int* totals;                  ///< scratch: [experts], zeros
  // The results, as in `Routing`.
  Operand sorted;
  std::int32_t* rows;
  float* weights;
  RowGroup* groups;
  std::int32_t* group_count;
  /// For `forecast_and_route`. Its forecast is written before the previous
  /// kernel has ended, so that cannot lie in a scratch.
  Handover handover;
};

/// logits = x × routerᵀ + bias, for a 16-bit router. It also clears `Route::totals`.
void find_router_logits(const Route& args, const TensorView& x, const TensorView& router,
                        const TensorView& logits, CUstream_st* stream);
void route(const Route& args, CUstream_st* stream);

// On Hopper alone.

/// Whether `norm_and_route` takes these tokens and their norm.
bool norms_and_routes(const RoutedTokens& tokens, int experts);
/// The norm, `find_router_logits` and `route` in one. It needs no `Route::logits` or `totals`.
void norm_and_route(const Route& args, const TensorView& router, CUstream_st* stream);
/// The same for a lone token with a `Route::handover`, which it also prepares. It takes no
/// `logit_bias` or `router_gains`.
void forecast_and_route(const Route& args, const TensorView& router, CUstream_st* stream);

}  // namespace octavo::ops::cuda
