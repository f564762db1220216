// Every rule of ops/sampling.h.

#include <set>

#include "core/integer.h"
#include "ops/fixture.h"
#include "ops/sampling_model.h"

namespace octavo::ops::testing {
namespace {

using Tokens = std::vector<int>;
using TokenSet = std::set<int>;

constexpr int vocabularies[] = {1, 7, 19, 1003, 128256};

class Sampling : public OpsTest {
 protected:
  /// Samples rows of equal length in one call.
  std::vector<Sample> sample(const std::vector<Row>& rows) {
    std::vector<float> logits;
    std::vector<SampleRule> rules;
    for (const Row& row : rows) {
      logits.insert(logits.end(), row.logits.begin(), row.logits.end());
      SampleRule& rule = rules.emplace_back(row.rule);
      rule.num_edits = static_cast<int>(row.edits.size());
      if (!row.edits.empty()) rule.edits = upload(row.edits);
      rule.num_uncounted = static_cast<int>(row.uncounted.size());
      if (!row.uncounted.empty()) rule.uncounted = upload(row.uncounted);
      if (!row.allowed.empty()) rule.allowed = upload(row.allowed);
    }
    const Shape shape = {std::ssize(rows), std::ssize(rows[0].logits)};
    Sample* samples = upload(std::vector<Sample>(rows.size()));
    ops->sample(tensor(logits, DType::f32, shape), blank(DType::f32, shape), upload(rules),
                samples);
    return download(samples, std::ssize(rows));
  }

  Tokens tokens(const std::vector<Row>& rows) {
    Tokens drawn;
    for (const Sample& each : sample(rows)) drawn.push_back(each.token);
    return drawn;
  }

  int token(const Row& row) { return tokens({row})[0]; }

  /// One row's tokens at `count` positions.
  Tokens draws(const Row& row, int count) {
    std::vector<Row> rows(count, row);
    for (int i = 0; i < count; ++i) rows[i].rule.position = i;
    return tokens(rows);
  }

  /// The tokens that come up when token 100 × i has probability `shares[i]`, among many unlikely.
  TokenSet kept(const std::vector<double>& shares, SampleRule rule) {
    Row row = {.logits = random_values(1003, DType::f32, 1), .rule = rule};
    for (float& logit : row.logits) logit -= 40;
    for (std::size_t i = 0; i < shares.size(); ++i) row.logits[100 * i] = std::log(shares[i]);
    TokenSet seen;
    for (const int drawn : draws(row, 400)) seen.insert(drawn % 100 == 0 ? drawn / 100 : -drawn);
    return seen;
  }
};

TEST_P(Sampling, GreedyTakesTheLowestOfTheLargest) {
  for (const int size : vocabularies) {
    std::vector<Row> rows(3, {.logits = random_values(size, DType::f32, size)});
    rows[1].logits[size - 1] = 9;
    rows[2].logits[size - 1] = rows[2].logits[size / 2] = rows[2].logits[size / 3] = 9;
    EXPECT_EQ(tokens(rows), (Tokens{ranking(rows[0].logits)[0], size - 1, size / 3}));
  }
}

TEST_P(Sampling, EditsChangeTheWinner) {
  const std::vector<float> logits = {1, 4, 3, -2, 0};
  const std::vector<float> negative = {-5, -2, -3, -9, -9};
  const SampleRule repetition = {.repetition_penalty = 2};
  const SampleRule frequency = {.frequency_penalty = 0.4F};
  const SampleRule presence = {.presence_penalty = 1.5F};
  const std::vector<std::pair<Row, int>> examples = {
      {{logits, {}, {{.token = 3, .bias = 6.5F}}}, 3},
      {{logits, {}, {{.token = 2, .bias = -INFINITY}, {.token = 1, .bias = -INFINITY}}}, 0},
      {{logits, repetition, {{.token = 1, .in_prompt = true}}}, 2},
      {{negative, repetition, {{.token = 1, .output_count = 1}}}, 2},
      {{logits, presence, {{.token = 1, .in_prompt = true}}}, 1},
      {{logits, presence, {{.token = 1, .output_count = 1}}}, 2},
      {{logits, frequency, {{.token = 1, .output_count = 2}}}, 1},
      {{logits, frequency, {{.token = 1, .output_count = 3}}}, 2},
      // Uncounted tokens: unlisted, listed, counted just once, another token, and repeats.
      {{logits, presence, {}, {1}}, 2},
      {{logits, frequency, {{.token = 1, .output_count = 2}}, {1}}, 2},
      {{logits, {.presence_penalty = 0.6F}, {{.token = 1, .output_count = 1}}, {1}}, 1},
      {{logits, presence, {{.token = 1, .output_count = 1}}, {2}}, 1},
      {{logits, frequency, {}, {1, 0, 1}}, 1},
      {{logits, frequency, {}, {1, 0, 1, 1}}, 2},
      {{logits, frequency, {{.token = 1, .output_count = 1}}, {1, 4, 1}}, 2},
      {{logits, {.position = 6, .stops_from = 7}, {{.token = 1, .is_stop = true}}}, 2},
      {{logits, {.position = 7, .stops_from = 7}, {{.token = 1, .is_stop = true}}}, 1}};
  for (std::size_t i = 0; i < examples.size(); ++i) {
    EXPECT_EQ(token(examples[i].first), examples[i].second) << "example " << i;
  }
}

TEST_P(Sampling, ThousandsOfEditsAllApply) {
  Row row = {.logits = random_values(5001, DType::f32, 1), .rule = {.temperature = 1}};
  for (int i = 5000; i >= 0; --i) {
    if (i != 1234) row.edits.push_back({.token = i, .bias = -INFINITY});
  }
  EXPECT_EQ(token(row), 1234);
}

TEST_P(Sampling, TheMaskComesBeforeTheFilters) {
  Row row = {.logits = std::vector<float>(1003, 9), .allowed = std::vector<std::uint32_t>(32)};
  for (const int id : {31, 32, 500, 1002}) {
    row.allowed[id / 32] |= 1U << (id % 32);
    row.logits[id] = id == 500 ? -1 : 0;
  }
  row.allowed.back() |= 1U << 31;  // past the vocabulary
  row.edits = {{.token = 5, .bias = 100}};
  EXPECT_EQ(token(row), 31);
  row.rule = {.temperature = 1, .top_k = 3};
  const Tokens drawn = draws(row, 60);
  EXPECT_EQ(TokenSet(drawn.begin(), drawn.end()), (TokenSet{31, 32, 1002}));
}

TEST_P(Sampling, FiltersKeepTheRightTokensAndTheirTies) {
  const std::vector<double> shares = {0.1, 0.3, 0.05, 0.2, 0.1, 0.25};
  const TokenSet all = {0, 1, 2, 3, 4, 5};
  const TokenSet with_tie = {0, 1, 3, 4, 5};
  EXPECT_EQ(kept(shares, {.temperature = 1}), all);
  EXPECT_EQ(kept(shares, {.temperature = 1, .min_p = 0.25F}), with_tie);
  EXPECT_EQ(kept(shares, {.temperature = 1, .min_p = 1}), TokenSet{1});
  EXPECT_EQ(kept(shares, {.temperature = 0.5F, .min_p = 0.25F}), (TokenSet{1, 3, 5}));
  EXPECT_EQ(kept(shares, {.temperature = 1, .top_k = 1}), TokenSet{1});
  EXPECT_EQ(kept(shares, {.temperature = 1, .top_k = 3}), (TokenSet{1, 3, 5}));
  EXPECT_EQ(kept(shares, {.temperature = 1, .top_k = 4}), with_tie);
  EXPECT_EQ(kept(shares, {.temperature = 1, .top_k = 5000}), all);
  EXPECT_EQ(kept(shares, {.temperature = 1, .top_p = 1e-9F}), TokenSet{1});
  EXPECT_EQ(kept(shares, {.temperature = 1, .top_p = 0.54F}), (TokenSet{1, 5}));
  EXPECT_EQ(kept(shares, {.temperature = 1, .top_p = 0.56F}), (TokenSet{1, 3, 5}));
  EXPECT_EQ(kept(shares, {.temperature = 1, .top_p = 0.8F}), with_tie);
  // top_p is a share of what the filters before it kept, and top_k brings nothing back.
  EXPECT_EQ(kept(shares, {.temperature = 1, .top_k = 3, .top_p = 0.7F}), (TokenSet{1, 5}));
  EXPECT_EQ(kept(shares, {.temperature = 1, .min_p = 0.5F, .top_p = 0.7F}), (TokenSet{1, 5}));
  EXPECT_EQ(kept(shares, {.temperature = 1, .min_p = 0.5F, .top_k = 6}), (TokenSet{1, 3, 5}));
}

TEST_P(Sampling, TheWinnerHasTheLargestNoisyLogit) {
  const std::vector<SampleRule> rules = {
      {.temperature = 1},
      {.temperature = 1e-4F},
      {.temperature = 50, .top_k = 40},
      {.temperature = 2, .top_p = 0.3F},
      {.temperature = 0.7F, .top_p = 0.95F},
      {.temperature = 3, .min_p = 0.2F},
      {.temperature = 1.5F, .min_p = 1e-3F, .top_k = 900, .top_p = 0.8F}};
  for (const int size : vocabularies) {
    std::vector<Row> rows;
    for (std::size_t i = 0; i < rules.size() * (size < 2000 ? 20 : 1); ++i) {
      // BF16 values tie often.
      rows.push_back(
          {random_values(size, i % 2 ? DType::bf16 : DType::f32, i, 3), rules[i % rules.size()]});
      rows.back().rule.seed = 0x123456789abcULL * i;
      rows.back().rule.position = size + i;
    }
    const Tokens drawn = tokens(rows);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      ASSERT_TRUE(drawn[i] >= 0 && drawn[i] < size) << drawn[i];
      // Sums in float may put top_p's edge, and a near tie, either way.
      EXPECT_GE(noisy_logits(rows[i], 1e-5)[drawn[i]] + 1e-3,
                std::ranges::max(noisy_logits(rows[i], -1e-5)))
          << "row " << i << " of " << size;
    }
  }
}

TEST_P(Sampling, DrawsFollowTheSoftmax) {
  constexpr int count = 10000;
  const Row row = {random_values(21, DType::f32, 5), {.temperature = 1.3F, .seed = 77}};
  const auto logits = filtered_logits(row);
  const Tokens drawn = draws(row, count);
  double chi_square = 0;
  for (int id = 0; id < 21; ++id) {
    const double expected = count * std::exp(logits[id] - log_sum_exp(logits));
    chi_square += std::pow(std::ranges::count(drawn, id) - expected, 2) / expected;
  }
  EXPECT_LT(chi_square, 45.3);  // the 99.9th percentile at 20 degrees of freedom
}

TEST_P(Sampling, LogprobsDescribeTheUneditedLogits) {
  for (const int size : vocabularies) {
    auto logits = random_values(size, DType::bf16, size, 4);
    if (size > 1) logits[1] = -INFINITY;
    const int last = size - 1;
    const std::vector<Row> rows = {
        {logits, {.top_logprobs = 0}},
        {logits,
         {.temperature = 0.5F, .top_k = 2, .top_logprobs = 20},
         {{.token = last, .bias = 100}}},
        {logits, {.temperature = 1, .given_token = size / 2, .top_logprobs = 5}}};
    const auto samples = sample(rows);
    const auto order = ranking(logits);
    const double log_total = log_sum_exp(logits);
    const Tokens expected = {order[0], last, size / 2};
    for (int i = 0; i < 3; ++i) {
      SCOPED_TRACE(::testing::Message() << "row " << i << " of " << size);
      const float chosen = logits[expected[i]];
      EXPECT_EQ(samples[i].token, expected[i]);
      EXPECT_NEAR(samples[i].logprob, chosen - log_total, 2e-5);
      EXPECT_EQ(samples[i].rank,
                1 + std::ranges::count_if(logits, [&](float x) { return x > chosen; }));
      const int finite = std::max(1, size - 1);
      for (int place = 0; place < std::min(rows[i].rule.top_logprobs, finite); ++place) {
        EXPECT_EQ(samples[i].top_tokens[place], order[place]);
        EXPECT_NEAR(samples[i].top_logprobs[place], logits[order[place]] - log_total, 2e-5);
      }
    }
  }
}

TEST_P(Sampling, ABadRowFailsAlone) {
  for (const int size : {7, 1003}) {
    for (const float temperature : {0.0F, 1.0F}) {
      Row good = {random_values(size, DType::f32, 1),
                  {.temperature = temperature, .top_logprobs = 2}};
      good.logits[3] = 100;
      std::vector<Row> rows(7, good);
      rows[1].logits[size - 1] = NAN;
      rows[2].logits[0] = INFINITY;
      rows[3].logits.assign(size, -INFINITY);
      rows[4].allowed.assign(ceil_div(size, 32), 0);
      rows[5].logits[2] = NAN;
      rows[5].rule.given_token = 1;
      EXPECT_EQ(tokens(rows), (Tokens{3, -1, -1, -1, -1, -1, 3}));
    }
  }
}

OCTAVO_TEST_ON(Sampling, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
