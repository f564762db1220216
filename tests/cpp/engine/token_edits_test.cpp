#include "engine/token_edits.h"

#include <gtest/gtest.h>

#include <array>
#include <map>
#include <tuple>
#include <vector>

namespace octavo::engine {
namespace {

/// By token: its count in the output, whether it is in the prompt, its bias, and whether it stops.
using Written = std::map<int, std::tuple<int, bool, float, bool>>;

Written written(const TokenEdits& edits) {
  std::vector<ops::TokenEdit> list(edits.size());
  edits.write(list.data());
  Written by_token;
  for (const ops::TokenEdit& edit : list) {
    by_token[edit.token] = {edit.output_count, edit.in_prompt, edit.bias, edit.is_stop};
  }
  EXPECT_EQ(by_token.size(), list.size());
  return by_token;
}

TEST(TokenEdits, RequestsShareTheirBiasesButNotTheirHistories) {
  const SamplingParams params{.min_tokens = 1,
                              .stop_token_ids = {1, 9},
                              .repetition_penalty = 2,
                              .logit_bias = {{1, 10}, {2, 20}, {3, 30}}};
  EXPECT_EQ(SamplingParams(params).logit_bias.edits().data(), params.logit_bias.edits().data());

  TokenEdits first(params, std::array{2, 7});
  const TokenEdits second(params, {});
  for (const int token : {3, 3, 8}) first.count_output(token);
  const Written history = {{1, {0, false, 10, true}},  {2, {0, true, 20, false}},
                           {3, {2, false, 30, false}}, {7, {0, true, 0, false}},
                           {8, {1, false, 0, false}},  {9, {0, false, 0, true}}};
  EXPECT_EQ(written(first), history);
  const Written none = {{1, {0, false, 10, true}},
                        {2, {0, false, 20, false}},
                        {3, {0, false, 30, false}},
                        {9, {0, false, 0, true}}};
  EXPECT_EQ(written(second), none);
}

}  // namespace
}  // namespace octavo::engine
