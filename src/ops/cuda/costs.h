#pragma once

// Every measured number that the choice of a kernel rests on.

#include <cstdlib>

namespace octavo::ops::cuda {

struct GemmCosts {
  /// How full the tiled GEMM's waves must be for it to beat cuBLASLt, which has smaller tiles to
  /// choose from. A gate saves more than the other epilogues do.
  double least_gated_filling;
  double least_filling;
  /// Those others gain only once the output outgrows L2, which takes more waves than this.
  int least_waves;
  /// With block scales, the rival is the streamed GEMM.
  double least_block_filling;
  /// The most rows that experts have on average where groups of 16, 32 and 64 rows are best.
  /// Beyond, the tiled GEMM takes them.
  int mean_rows_of_groups[3];
  /// The most tokens for which our own kernel finds a router's logits sooner than cuBLASLt.
  int most_router_tokens;
};

inline double knob(const char* name, double usual) {
  const char* v = std::getenv(name);
  return v ? std::atof(v) : usual;
}
/// The only GPU that has been measured.
#define h100                                                                                       \
  (GemmCosts{                                                                                      \
      .least_gated_filling = 0.8,                                                                  \
      .least_filling = 0.9,                                                                        \
      .least_waves = 3,                                                                            \
      .least_block_filling = knob("K_FILL", 0.6),                                                  \
      .mean_rows_of_groups = {(int)knob("K_16", 6), (int)knob("K_32", 18), (int)knob("K_64", 40)}, \
      .most_router_tokens = (int)knob("K_ROUTER", 1024)})

}  // namespace octavo::ops::cuda
