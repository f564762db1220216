#pragma once

// The measured numbers that the choice of a GEMM rests on.

#include <array>

namespace octavo::ops::cuda {

struct GemmCosts {
  /// How full the tiled GEMM's waves must be for it to beat cuBLASLt, which has smaller tiles to
  /// choose from. A gate saves more than the other epilogues do.
  double least_gated_filling;
  double least_filling;
  double least_block_filling;        ///< with block scales, for any epilogue
  double least_filling_over_stream;  ///< to beat the streamed GEMM, where cuBLASLt is no choice
  /// Those others gain only once the output outgrows L2, which takes more waves than this.
  int least_waves;
  /// A gate makes the streamed GEMM's shares twice as large, so it needs enough waves of them.
  double least_gated_waves;
  double least_gated_expert_waves;
  /// With a scale for each row, up to so many gain nothing from a gate in the streamed GEMM.
  int most_rows_of_gating_pass;
  /// The most rows that experts have on average where groups of 16, 32 and 64 rows are best.
  /// Beyond, the tiled GEMM takes them.
  std::array<int, 3> mean_rows_of_groups;
  /// The most tokens for which our own kernel finds a router's logits sooner than cuBLASLt.
  int most_router_tokens;
  /// The most tokens for which the packed GEMM on `mma.sync` beats widening the weights for
  /// cuBLASLt.
  int most_mma_tokens;
  /// The share of the multiprocessors that its larger tiles must keep busy.
  double least_packed_filling;
};

/// The only GPU that has been measured.
constexpr GemmCosts h100 = {.least_gated_filling = 0.8,
                            .least_filling = 0.9,
                            .least_block_filling = 0.7,
                            .least_filling_over_stream = 0.5,
                            .least_waves = 3,
                            .least_gated_waves = 0.7,
                            .least_gated_expert_waves = 5,
                            .most_rows_of_gating_pass = 16,
                            .mean_rows_of_groups = {6, 18, 40},
                            .most_router_tokens = 256,
                            .most_mma_tokens = 256,
                            .least_packed_filling = 0.7};

}  // namespace octavo::ops::cuda
