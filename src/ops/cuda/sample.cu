// The sampler: a block for each row, and no sort of the vocabulary. Few rows would leave the GPU
// idle, so other blocks first survey slices of them.

#include <cfloat>

#include "core/integer.h"
#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "ops/cuda/kernels.h"
#include "ops/cuda/logit_row.cuh"

namespace octavo::ops::cuda {
namespace {

/// Writes the row, with the rule's mask and edits applied, to `edited`.
__device__ void edit(const LogitRow& raw, const SampleRule& rule, float* edited) {
  raw.for_each(
      [&](float logit, int token) { edited[token] = is_allowed(rule, token) ? logit : -INFINITY; });
  __syncthreads();  // the copy is complete
  const auto apply = [&](const TokenEdit& entry) {
    if (is_allowed(rule, entry.token))
      edited[entry.token] = edited_logit(raw[entry.token], entry, rule);
  };
  const auto own = static_cast<int>(threadIdx.x);
  if (own < rule.num_uncounted) apply({rule.uncounted[own]});  // repeats write the same value
  __syncthreads();  // a listed token's edit comes after that, and replaces it
  for (int i = own; i < rule.num_edits; i += sampler_threads) apply(rule.edits[i]);
  __syncthreads();  // the edits are complete
}

/// The race in which the largest of logit / temperature + noise wins.
struct Race {
  __device__ __forceinline__ Race(const SampleRule& rule, float peak)
      : rule(rule), peak(peak), inverse_temperature(fminf(1 / rule.temperature, FLT_MAX)) {}

  __device__ __forceinline__ float scaled(float logit) const {
    return (logit - peak) * inverse_temperature;
  }

  __device__ __forceinline__ Candidate entry(float logit, int token) const {
    // Noise lies in (-3, 17), so a token 20 behind cannot win.
    if (logit < floor || scaled(logit) < -20) return {};
    return Candidate::of(scaled(logit) + gumbel_noise(token_draw(rule, token)), token);
  }

  const SampleRule& rule;
  float peak;  ///< the largest logit
  float inverse_temperature;
  float floor = -FLT_MAX;  ///< the least logit that takes part
};

/// Two tokens of a slice of unedited logits: the likeliest, and the winner of its own race.
struct Survey {
  int top;
  int winner;
};

/// A row's surveys, if it has any.
struct Surveys {
  const Survey* slices;
  int count;

  /// `LogitRow::best`, if that must be one of the surveys' tokens.
  template <class Rate>
  __device__ __forceinline__ Candidate best(const LogitRow& row, int Survey::*which,
                                            Rate rate) const {
    if (count == 0) return row.best(rate);
    const int token = slices[threadIdx.x % count].*which;
    return {reduce_block(rate(row[token], token).key, Max{})};
  }
};

/// Whether a draw's first round is a race of all unedited logits.
__device__ __forceinline__ bool races_all(const SampleRule& rule) {
  return rule.given_token < 0 && !has_edits(rule) && rule.temperature != 0 && rule.top_k <= 0 &&
         rule.min_p == 0;
}

/// A block for each row (x) and slice (y). The surveys go to the start of the row's scratch.
__global__ void __launch_bounds__(sampler_threads)
    survey_kernel(const float* logits, float* scratch, int vocabulary, const SampleRule* rules) {
  const std::int64_t start = std::int64_t{blockIdx.x} * vocabulary;
  const SampleRule rule = rules[blockIdx.x];
  const auto edge = [&](unsigned slice) {
    return static_cast<int>(std::int64_t{vocabulary} * slice / gridDim.y);
  };
  const int first = edge(blockIdx.y);
  const LogitRow slice(logits + start + first, edge(blockIdx.y + 1) - first);
  await_inputs();
  const Candidate top = slice.largest();
  Survey survey{first + top.token(), first + top.token()};
  if (races_all(rule) && isfinite(top.score())) {
    const Race race(rule, top.score());
    survey.winner =
        slice.best([&](float logit, int token) { return race.entry(logit, first + token); })
            .token();
  }
  if (threadIdx.x == 0) reinterpret_cast<Survey*>(scratch + start)[blockIdx.y] = survey;
}

/// Draws among the tokens that the rule's filters keep. `peak` is the row's largest logit.
__device__ int draw(const LogitRow& row, int vocabulary, float peak, const SampleRule& rule,
                    Surveys surveys) {
  Race race(rule, peak);
  race.floor = fmaxf(peak + rule.temperature * logf(rule.min_p), race.floor);
  if (rule.top_k > 0 && rule.top_k < vocabulary)
    race.floor = fmaxf(race.floor, row.kth_largest(rule.top_k));

  const auto kept_mass = [&] {
    return row.sum(
        [&](float logit) { return logit >= race.floor ? __expf(race.scaled(logit)) : 0.0F; });
  };
  const float nucleus = rule.top_p < 1 ? rule.top_p * kept_mass() : INFINITY;

  // A winner outside the nucleus rules out every token as unlikely as itself. The noise stays, so
  // the last round's winner is the nucleus's own.
  const auto entry = [&](float logit, int token) { return race.entry(logit, token); };
  for (surveys.count = races_all(rule) ? surveys.count : 0;; surveys.count = 0) {
    const int token = surveys.best(row, &Survey::winner, entry).token();
    if (rule.top_p >= 1 || row[token] == peak) return token;
    race.floor = nextafterf(row[token], INFINITY);
    if (kept_mass() < nucleus) return token;
  }
}

/// Fills in the log-probabilities of `token` and of the likeliest tokens, from `top` down.
__device__ void report(const LogitRow& raw, Candidate top, int token, int count, Sample& sample) {
  const float peak = top.score();
  const float log_total = logf(raw.sum([&](float logit) { return __expf(logit - peak); }));
  const float own = raw[token];
  const int ahead = raw.sum([&](float logit) { return logit > own ? 1 : 0; });
  if (threadIdx.x == 0) {
    sample.logprob = own - peak - log_total;
    sample.rank = ahead + 1;
  }
  for (int i = 0; i < count; ++i) {
    if (i > 0) {
      top = raw.best([previous = top.key](float logit, int id) {
        const Candidate next = Candidate::of(logit, id);
        return next.key < previous ? next : Candidate{};
      });
    }
    if (threadIdx.x == 0) {
      sample.top_tokens[i] = top.token();
      sample.top_logprobs[i] = top.score() - peak - log_total;
    }
  }
}

__global__ void __launch_bounds__(sampler_threads)
    sample_kernel(const float* logits, float* scratch, int vocabulary, const SampleRule* rules,
                  int slices, Sample* samples) {
  const std::int64_t start = std::int64_t{blockIdx.x} * vocabulary;
  const SampleRule rule = rules[blockIdx.x];
  const LogitRow raw(logits + start, vocabulary);
  const Surveys surveys{reinterpret_cast<const Survey*>(scratch + start), slices};
  await_inputs();
  const Candidate top = surveys.best(
      raw, &Survey::top, [](float logit, int token) { return Candidate::of(logit, token); });

  int token = isfinite(top.score()) ? rule.given_token : Sample::failed;
  if (isfinite(top.score()) && rule.given_token < 0) {
    const bool edits = has_edits(rule);
    if (edits) edit(raw, rule, scratch + start);
    const LogitRow row = edits ? LogitRow(scratch + start, vocabulary) : raw;
    const Candidate peak = edits ? row.largest() : top;
    if (!isfinite(peak.score())) {
      token = Sample::failed;
    } else {
      token =
          rule.temperature == 0 ? peak.token() : draw(row, vocabulary, peak.score(), rule, surveys);
    }
  }

  Sample& sample = samples[blockIdx.x];
  if (threadIdx.x == 0) sample.token = token;
  if (token != Sample::failed && rule.top_logprobs >= 0) {
    report(raw, top, token, min(rule.top_logprobs, vocabulary), sample);
  }
}

}  // namespace

void sample(const TensorView& logits, const TensorView& scratch, const SampleRule* rules,
            Sample* samples, bool is_invariant, cudaStream_t stream) {
  constexpr int blocks_at_once = 128;
  constexpr int least_slice = 4096;
  const auto rows = static_cast<unsigned>(logits.shape[0]);
  const auto vocabulary = static_cast<int>(logits.shape[1]);
  const int planned_rows = is_invariant ? 16 : static_cast<int>(rows);
  int slices = std::min(blocks_at_once / planned_rows, vocabulary / least_slice);
  if (slices < 2) slices = 0;
  if (slices > 0)
    launch_early(survey_kernel, {dim3(rows, slices), sampler_threads}, stream, logits.as<float>(),
                 scratch.as<float>(), vocabulary, rules);
  launch_early(sample_kernel, {rows, sampler_threads}, stream, logits.as<float>(),
               scratch.as<float>(), vocabulary, rules, slices, samples);
}

}  // namespace octavo::ops::cuda
