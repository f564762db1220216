// Dense GEMMs of weights with a scale for each block, at the sizes that Hopper's kernels differ in.

#include <algorithm>

#include "ops/gemm_checks.h"

namespace octavo::ops::testing {
namespace {

class BlockFp8 : public GemmTest {
 protected:
  /// Stores, adds to a residual, and gates; the weights have `weight_rows` each time.
  void check_epilogues(int rows, int weight_rows, int depth) {
    check_update({rows, weight_rows, depth, block_fp8});
    check_gated({rows, weight_rows / 2, depth, block_fp8});
  }

  /// `round_and_linear` must give the bits of its two parts.
  void check_rounding(int rows, int weight_rows, int depth) {
    const Case scope(*this, concat(rows, " x ", weight_rows, " x ", depth));
    const auto weights = Weights{{weight_rows, depth}, block_fp8, weight_dtype()}.make(*maker);
    auto values = random_values(std::int64_t{rows} * depth, weight_dtype(), 3);
    std::fill_n(values.begin(), group_columns, 0);
    const TensorView x = activations(values, rows, depth);
    const ScratchNeed need = ops->linear_need(*weights, rows);
    EXPECT_TRUE(read(ops->settle(ops->round_and_linear(x, *weights, {}, scratch_for(need)))) ==
                multiply(x, *weights));
  }
};

TEST_P(BlockFp8, HopperMultipliesInFp8) {
  if (on_cpu() || driver().name().find("H100") == std::string::npos) return;
  const auto weights = Weights{{384, 272}, block_fp8, weight_dtype()}.make(*maker);
  EXPECT_STREQ(name_of(weights->input().rounding), "per_group")
      << "or these tests miss its kernels";
}

// Few rows of deep weights are split among blocks; many make a block take several tiles.
TEST_P(BlockFp8, FewTokensStreamTheWeights) {
  const auto shapes = gpu_cases<std::pair<int, int>>(
      {{32, 128}, {416, 272}},
      {{256, 4224}, {1440, 4240}, {4096, 1152}, {6144, 8320}, {34016, 272}, {17152, 128}});
  for (const auto& [weight_rows, depth] : shapes) {
    for (const int rows : {1, 3, 16, 17, 33, 64}) check_epilogues(rows, weight_rows, depth);
  }
}

// Hopper's blocks round their own columns if they have one share, and that fits their ring.
TEST_P(BlockFp8, AGemmMayRoundItsOwnInput) {
  const auto shapes = gpu_cases<std::pair<int, int>>(
      {{416, 272}}, {{32, 128}, {2048, 4096}, {256, 6144}, {256, 6160}, {8576, 640}, {17152, 256}});
  for (const auto& [weight_rows, depth] : shapes) {
    for (const int rows : {1, 2, 3, 4, 5, 16, 17}) check_rounding(rows, weight_rows, depth);
  }
}

TEST_P(BlockFp8, MiddlingBatchesMatchPlainSums) {
  const auto shapes = gpu_cases<std::pair<int, int>>({{160, 144}}, {{1440, 1040}, {8448, 384}});
  for (const auto& [weight_rows, depth] : shapes) {
    for (const int rows : {65, 127, 129, 258, 600}) check_epilogues(rows, weight_rows, depth);
  }
}

// Whole and ragged tiles, a ragged last group, and gates whose up half starts within a block.
TEST_P(BlockFp8, TilesFillAGpu) {
  if (on_cpu()) return;
  check_epilogues(4099, 4224, 384);
  check_epilogues(4096, 4096, 128);
  check_epilogues(2050, 8480, 272);
  check_epilogues(8200, 2048, 2176);
}

TEST_P(BlockFp8, TilesTakeABiasAndGelu) {
  if (on_cpu()) return;
  check_update({4099, 4224, 384, block_fp8, true});
  check_gated({4099, 2048, 384, block_fp8, true});
  check_gated({4099, 2048, 384, block_fp8, false, Activation::gelu_tanh});
}

// The smallest shapes that reach each kernel, for compute-sanitizer.
TEST_P(BlockFp8, Sanitize) {
  for (const int rows : {3, 17, 33, 70}) check_epilogues(rows, 288, 272);
  if (on_cpu()) return;
  check_epilogues(3, 32, 4224);
  check_rounding(3, 32, 4240);
  check_epilogues(2047, 4096, 144);
}

OCTAVO_TEST_ON(BlockFp8, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
