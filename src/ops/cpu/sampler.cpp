// Samples one row as ops/sampling.h describes. Compiled once for each instruction set.

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/cpu/kernels.h"
#include "ops/cpu/logits.h"

namespace octavo::ops::cpu {
OCTAVO_SIMD_BEGIN
namespace {

using simd::Floats;
using simd::infinity;
using simd::lanes;

void apply_edits(const SamplerRow& row, const SampleRule& rule) {
  const auto apply = [&](const TokenEdit& edit) {
    row.edited[edit.token] = edited_logit(row.logits[edit.token], edit, rule);
  };
  for (int i = 0; i < rule.num_uncounted; ++i) apply({.token = rule.uncounted[i]});
  std::for_each_n(rule.edits, rule.num_edits, apply);  // these replace those
}

void apply_mask(const SamplerRow& row, const std::uint32_t* allowed) {
  const simd::Ints lane_bits = 1 << simd::lane_indices();
  for (int i = 0; i < row.vocabulary; i += lanes) {
    const auto word = static_cast<std::int32_t>(allowed[i / 32] >> (i % 32));
    const Floats x = simd::load(row.edited + i, row.vocabulary - i);
    simd::store((lane_bits & word) != 0 ? x : simd::splat(-infinity), row.edited + i,
                row.vocabulary - i);
  }
}

/// The least logit that min_p, top_k and top_p keep.
float find_floor(Logits logits, Likelihood likelihood, const SampleRule& rule, float* scratch) {
  const float peak = likelihood.peak;
  float floor = std::max(lowest_logit, peak + rule.temperature * std::log(rule.min_p));
  floor = std::min(floor, peak);
  if (rule.top_k > 0 && rule.top_k < logits.size) {
    floor = find_cutoff(logits, floor, peak, Count{}, rule.top_k, scratch);
  }
  if (rule.top_p < 1) {
    const double wanted = rule.top_p * weight_from(logits, floor, likelihood);
    floor = find_cutoff(logits, floor, peak, likelihood, wanted, scratch);
  }
  return floor;
}

/// The token from `floor` up with the largest logit + noise.
int draw(Logits logits, Likelihood likelihood, float floor, const SampleRule& rule) {
  // A draw lies in [2^-24, 1 - 2^-24], which bounds its noise.
  constexpr float least_noise = -3;
  constexpr float most_noise = 17;
  int winner = Sample::failed;
  float best = least_noise;  // the peak, whose exponent is 0, is sure to beat this
  for (int first = 0; first < logits.size; first += lanes) {
    const Floats x = logits.at(first);
    const Floats exponents = likelihood.exponent(x);
    unsigned hopeful = simd::at_least(x, simd::splat(floor)) &
                       simd::at_least(exponents, simd::splat(best - most_noise));
    if (hopeful == 0) continue;

    float draws[lanes];
    OCTAVO_PRAGMA(GCC unroll 1)  // unrolled, it is not vectorised
    for (int lane = 0; lane < lanes; ++lane) draws[lane] = token_draw(rule, first + lane);
    // Noise is at most -log(1 - draw), so few tokens need the two logarithms.
    const Floats reach = simd::exp2((exponents - best) * simd::log2_e) * 1.001F;
    for (hopeful &= simd::at_least(reach, 1 - simd::load(draws)); hopeful != 0;
         hopeful &= hopeful - 1) {
      const int lane = std::countr_zero(hopeful);
      const float score = exponents[lane] + gumbel_noise(draws[lane]);
      if (score > best) {
        best = score;
        winner = first + lane;
      }
    }
  }
  return winner;
}

int choose_token(const SamplerRow& row, float peak, const SampleRule& rule) {
  Logits logits = {row.logits, row.vocabulary};
  if (has_edits(rule)) {
    std::copy_n(row.logits, row.vocabulary, row.edited);
    apply_edits(row, rule);
    if (rule.allowed) apply_mask(row, rule.allowed);
    logits.data = row.edited;
    peak = peak_of(logits);
    if (!std::isfinite(peak)) return Sample::failed;
  }
  if (rule.temperature == 0) return find_at_least(logits, peak);
  const Likelihood likelihood = {.peak = peak,
                                 .coldness = std::min(1 / rule.temperature, -lowest_logit)};
  return draw(logits, likelihood, find_floor(logits, likelihood, rule, row.candidates), rule);
}

/// Fills `tokens` with the `count` likeliest, by insertion. Most tokens are passed over in bulk.
void list_likeliest(Logits logits, int count, std::int32_t* tokens) {
  for (int token = 0; token < logits.size;) {
    int place = std::min(token, count - 1);
    for (; place > 0 && logits.data[tokens[place - 1]] < logits.data[token]; --place) {
      tokens[place] = tokens[place - 1];
    }
    tokens[place] = token++;
    if (token >= count) {
      token = find_at_least(logits, just_above(logits.data[tokens[count - 1]]), token);
    }
  }
}

void report_logprobs(Logits logits, float peak, int alternatives, Sample& sample) {
  const auto log_total = static_cast<float>(
      std::log(weight_from(logits, lowest_logit, Likelihood{.peak = peak, .coldness = 1})));
  const float chosen = logits.data[sample.token];
  sample.logprob = chosen - peak - log_total;
  sample.rank = 1 + static_cast<int>(weight_from(logits, just_above(chosen), Count{}));

  const int listed = std::min(alternatives, logits.size);
  if (listed > 0) list_likeliest(logits, listed, sample.top_tokens);
  for (int i = 0; i < alternatives; ++i) {
    if (i >= listed) sample.top_tokens[i] = Sample::failed;
    sample.top_logprobs[i] =
        i < listed ? logits.data[sample.top_tokens[i]] - peak - log_total : -infinity;
  }
}

void sample_row(const SamplerRow& row, const SampleRule& rule, Sample& sample) {
  const Logits logits = {row.logits, row.vocabulary};
  const float peak = peak_of(logits);
  if (!std::isfinite(peak)) {
    sample.token = Sample::failed;
    return;
  }
  sample.token = rule.given_token >= 0 ? rule.given_token : choose_token(row, peak, rule);
  if (sample.token != Sample::failed && rule.top_logprobs >= 0) {
    report_logprobs(logits, peak, rule.top_logprobs, sample);
  }
}

}  // namespace

constexpr SamplerKernels sampler_kernels = {.sample = sample_row};

OCTAVO_SIMD_END
}  // namespace octavo::ops::cpu

OCTAVO_EXPORT_KERNELS(ops::cpu::SamplerKernels, ops::cpu::sampler_kernels)
