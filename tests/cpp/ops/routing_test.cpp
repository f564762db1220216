// Which experts a token takes, with what weights, and where its rows then lie.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/random.h"
#include "ops/experts_checks.h"

namespace octavo::ops::testing {
namespace {

/// One token's logits and scores, in double. Here the logits are exact in float32 too, whatever the
/// order of their sums, and so ties between them are true ties.
struct Scores {
  std::vector<double> logits;
  std::vector<double> scores;

  Scores(const float* x, const std::vector<float>& router, int hidden, Scoring scoring) {
    for (auto row = router.begin(); row != router.end(); row += hidden) {
      logits.push_back(std::inner_product(row, row + hidden, x, 0.0));
    }
    const double peak = std::ranges::max(logits);
    double total = 0;
    for (const double logit : logits) total += std::exp(logit - peak);
    for (const double logit : logits) {
      scores.push_back(scoring == Scoring::softmax ? std::exp(logit - peak) / total
                                                   : 1 / (1 + std::exp(-logit)));
    }
  }

  /// The best expert that is not taken. That is `chosen` if float32 could not tell it from that.
  int best(const std::vector<float>& bias, const std::vector<char>& taken, int chosen) const {
    const auto merit = [&](int i) { return bias.empty() ? logits[i] : scores[i] + bias[i]; };
    int found = -1;
    for (int i = 0; i < std::ssize(logits); ++i) {
      if (!taken[i] && (found < 0 || merit(i) > merit(found))) found = i;
    }
    if (bias.empty() || merit(found) - merit(chosen) > 2e-6) return found;
    for (int i = 0; i < chosen; ++i) {
      if (!taken[i] && logits[i] == logits[chosen] && bias[i] == bias[chosen]) return i;
    }
    return chosen;
  }
};

class Router : public ExpertsTest {
 protected:
  /// The bits of `options` choose the scoring, a bias, renormalising and a factor.
  static void set_rule(Layer& layer, int top_k, int options) {
    layer.rule = {.top_k = top_k,
                  .scoring = (options & 1) != 0 ? Scoring::sigmoid : Scoring::softmax,
                  .renormalizes = (options & 4) != 0,
                  .factor = (options & 8) != 0 ? 2.5F : 1};
    const int biased = (options & 2) != 0 ? layer.shape.experts : 0;
    layer.choice_bias = on_grid(0x1p-5F, random_values(biased, DType::f32, 3, 0.03F));
  }

  /// Token 1 is all zeros, so that all its logits tie.
  Batch exact_batch(const Layer& layer, int tokens) const {
    Batch batch = random_batch(layer, tokens);
    batch.x = on_grid(0x1p-4F, std::move(batch.x));
    if (tokens > 1) std::fill_n(batch.x.begin() + layer.shape.hidden, layer.shape.hidden, 0);
    return batch;
  }

  void check(const Layer& layer, const Batch& batch) {
    const Case scope(*this, describe(layer, batch));
    Routing routing;
    Choices choices;
    const int declared = std::max(batch.tokens, batch.declared_tokens);
    ASSERT_NO_FATAL_FAILURE(route(layer, batch,
                                  scratch_for(ops->experts_need(experts_of(layer), declared)),
                                  routing, choices));
    const RoutingRule& rule = layer.rule;
    Mismatches experts("the experts [token, choice]");
    Mismatches weights("their weights");
#pragma omp parallel for if (batch.tokens * std::ssize(layer.router) > parallel_elements)
    for (std::int64_t token = 0; token < batch.tokens; ++token) {
      if (batch.is_padding(token) || token == batch.nan_token) continue;
      const int hidden = layer.shape.hidden;
      std::vector<float> x(&batch.x[token * hidden], &batch.x[token * hidden] + hidden);
      for (int i = 0; i < std::ssize(layer.router_factors); ++i) x[i] *= layer.router_factors[i];
      const Scores scores(x.data(), layer.router, hidden, rule.scoring);
      const std::int32_t* chosen = &choices.experts[token * rule.top_k];
      std::vector<char> taken(layer.shape.experts);
      double total = 0;
      for (int k = 0; k < rule.top_k; ++k) {
        experts.check(token, k, chosen[k], scores.best(layer.choice_bias, taken, chosen[k]), 0);
        taken[chosen[k]] = 1;
        total += scores.scores[chosen[k]];
      }
      for (int k = 0; k < rule.top_k; ++k) {
        const double own = layer.expert_factors.empty() ? 1 : layer.expert_factors[chosen[k]];
        const double weight =
            scores.scores[chosen[k]] / (rule.renormalizes ? total : 1) * rule.factor * own;
        weights.check(token, k, choices.weights[token * rule.top_k + k], weight,
                      2e-5 * weight + 1e-30);
      }
    }
    EXPECT_TRUE(experts.are_none());
    EXPECT_TRUE(weights.are_none());
  }

  std::vector<int> token_counts() const {
    return gpu_cases<int>({1, 2, 3, 8, 16, 31, 32, 33, 65, 256}, {3000});
  }
};

TEST_P(Router, FollowsEveryRule) {
  Layer layer = make_layer({40, 48, 16}, {}, {});
  for (int options = 0; options < 16; ++options) {
    for (const int tokens : {2, 3, 65}) {
      for (int top_k = 1; top_k <= max_top_k; top_k += options % 5 == 0 ? 1 : 5) {
        set_rule(layer, top_k, options);
        check(layer, exact_batch(layer, tokens));
      }
    }
  }
}

TEST_P(Router, TakesAnyNumberOfExpertsAndTokens) {
  int variant = 0;
  for (const int experts : {3, 8, 32, 40, 128, 160, max_experts}) {
    Layer layer = make_layer({experts, 48, 16}, {}, {});
    for (const int tokens : token_counts()) {
      for (const int top_k : {1 + variant % 7, 8, max_top_k}) {
        set_rule(layer, std::min(top_k, experts), variant++ % 16);
        check(layer, exact_batch(layer, tokens));
      }
    }
  }
}

TEST_P(Router, TakesAFactorForEachExpertAndGainsOfItsOwn) {
  int variant = 0;
  for (const MixtureShape shape :
       gpu_cases<MixtureShape>({{40, 48, 16}}, {{128, 2816, 128}, {160, 256, 128}})) {
    for (const Encoding encoding : {Encoding{}, block_fp8}) {
      Layer layer = make_layer(shape, {}, encoding);
      for (int i = 0; i < shape.experts; ++i) layer.expert_factors.push_back(0.5F + 0.01F * i);
      for (const bool has_gains : {false, true}) {
        for (int i = 0; has_gains && i < shape.hidden; ++i)  // which keep the logits exact
          layer.router_factors.push_back(std::array{1.0F, -0.5F, -1.0F}[random_bits(2, i) % 3]);
        for (const int tokens : {1, 2, 7, 33, 300}) {
          set_rule(layer, 8, variant++ % 16);
          check(layer, exact_batch(layer, tokens));
        }
      }
    }
  }
}

TEST_P(Router, TakesThousandsOfTokens) {
  Layer layer = make_layer({32, 32, 16}, {}, {});
  set_rule(layer, 4, 4);
  for (const int tokens : gpu_cases<int>({3000}, {8192, 70001})) {
    check(layer, exact_batch(layer, tokens));
  }
}

TEST_P(Router, RoundsWideTokensAsTheExpertsWantThem) {
  int variant = 0;
  const auto shapes =
      gpu_cases<MixtureShape>({{5, 704, 16}}, {{32, 2880, 128}, {128, 2048, 128}, {8, 7168, 128}});
  for (const MixtureShape shape : shapes) {
    for (const Encoding encoding : main_encodings()) {
      Layer layer = make_layer(shape, {}, encoding);
      for (const int tokens : gpu_cases<int>({1, 33}, {2, 16, 32, 256, 1027})) {
        set_rule(layer, 4, variant++ % 16);
        check(layer, exact_batch(layer, tokens));
      }
    }
  }
}

TEST_P(Router, NormsAnUpdateThatHasABias) {
  for (const int hidden : gpu_cases<int>({}, {256, 2880})) {  // the CPU leaves no bias to add
    Layer layer = make_layer({32, hidden, 128}, {}, main_encodings().front());
    set_rule(layer, 4, 0);
    for (const int tokens : {1, 2, 5}) {
      Batch batch = exact_batch(layer, tokens);
      batch.has_bias = true;
      check(layer, batch);
    }
  }
}

TEST_P(Router, WithoutABiasLogitsDecideWhereScoresRoundAlike) {
  Layer layer = make_layer({40, 48, 16}, {}, {});
  for (const int options : {0, 1, 4, 5}) {
    set_rule(layer, 8, options);
    for (const int tokens : {5, 65}) {
      Batch batch = exact_batch(layer, tokens);
      for (float& value : batch.x) value *= 16;  // sigmoids round to 1, and most of a softmax to 0
      check(layer, batch);
    }
  }
}

TEST_P(Router, PaddingReachesNoExpert) {
  Layer layer = make_layer({32, 48, 16}, {}, {});
  set_rule(layer, 4, 4);
  for (const int tokens : token_counts()) {
    for (const DType dtype : {DType::i32, DType::i64}) {
      for (const int percent : {0, 30, 100}) {
        Batch batch = exact_batch(layer, tokens);
        batch.presence_dtype = dtype;
        // In int64, the low half of a present token's number is negative, and that of padding not.
        const bool is_long = dtype == DType::i64;
        for (int i = 0; i < tokens; ++i) {
          const bool is_padding = static_cast<int>(random_bits(1, i) % 100) < percent;
          batch.presence.push_back(is_padding ? (is_long ? -(1LL << 32) : -1)
                                              : i % 2 * (is_long ? 1LL << 31 : 1));
        }
        check(layer, batch);
      }
    }
  }
}

TEST_P(Router, ATokenWithNanStillTakesDifferentExperts) {
  for (const int experts : {3, 40, 160}) {
    Layer layer = make_layer({experts, 48, 16}, {}, {});
    for (const int tokens : {3, 65}) {
      for (int options = 0; options < 8; ++options) {
        set_rule(layer, std::min(experts, 8), options);
        Batch batch = exact_batch(layer, tokens);
        batch.nan_token = 2;
        batch.x[2 * 48 + 5] = NAN;
        check(layer, batch);
      }
    }
  }
}

OCTAVO_TEST_ON(Router, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
