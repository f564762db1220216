// The sampler: a block for each row, and no sort of the vocabulary.

#include <cfloat>

#include "ops/cuda/kernels.h"
#include "ops/cuda/logit_row.cuh"

namespace octavo::ops::cuda {
namespace {

/// Writes the row, with the rule's mask and edits applied, to `edited`.
__device__ void edit(const LogitRow& raw, const SampleRule& rule, float* edited) {
  raw.for_each(
      [&](float logit, int token) { edited[token] = is_allowed(rule, token) ? logit : -INFINITY; });
  __syncthreads();  // the copy is complete
  const int uncounted = rule.uncounted_token == nullptr ? -1 : *rule.uncounted_token;
  bool listed = false;
  for (auto i = static_cast<int>(threadIdx.x); i < rule.num_edits; i += sampler_threads) {
    TokenEdit entry = rule.edits[i];
    listed |= entry.token == uncounted;
    entry.output_count += entry.token == uncounted ? 1 : 0;
    edited[entry.token] = edited_logit(edited[entry.token], entry, rule);
  }
  if (!__syncthreads_or(listed) && uncounted >= 0 && threadIdx.x == 0) {
    edited[uncounted] = edited_logit(edited[uncounted], {uncounted, 1}, rule);
  }
  __syncthreads();  // the edits are complete
}

/// Draws among the tokens that the rule's filters keep. `peak` is the row's largest logit.
__device__ int draw(const LogitRow& row, int vocabulary, float peak, const SampleRule& rule) {
  const float coldness = fminf(1 / rule.temperature, FLT_MAX);
  const auto scaled = [&](float logit) { return (logit - peak) * coldness; };
  float floor = fmaxf(peak + rule.temperature * logf(rule.min_p), -FLT_MAX);  // the least kept
  if (rule.top_k > 0 && rule.top_k < vocabulary) floor = fmaxf(floor, row.kth_largest(rule.top_k));

  const auto mass_from = [&](float least) {
    return row.sum([&](float logit) { return logit >= least ? __expf(scaled(logit)) : 0.0F; });
  };
  const float nucleus = rule.top_p < 1 ? rule.top_p * mass_from(floor) : INFINITY;

  // A winner outside the nucleus rules out every token as unlikely as itself. The noise stays, so
  // the last round's winner is the nucleus's own.
  const auto noisy = [&](float logit, int token) {
    // Noise lies in (-3, 17), so a token 20 behind cannot win.
    if (logit < floor || scaled(logit) < -20) return Candidate{};
    return Candidate::of(scaled(logit) + gumbel_noise(token_draw(rule, token)), token);
  };
  while (true) {
    const int token = row.best(noisy).token();
    if (rule.top_p >= 1 || row[token] == peak) return token;
    floor = nextafterf(row[token], INFINITY);
    if (mass_from(floor) < nucleus) return token;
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
                  Sample* samples) {
  const std::int64_t start = std::int64_t{blockIdx.x} * vocabulary;
  const SampleRule rule = rules[blockIdx.x];
  const LogitRow raw(logits + start, vocabulary);
  const Candidate top = raw.largest();

  int token = isfinite(top.score()) ? rule.given_token : Sample::failed;
  if (isfinite(top.score()) && rule.given_token < 0) {
    const bool edits =
        rule.num_edits > 0 || rule.uncounted_token != nullptr || rule.allowed != nullptr;
    if (edits) edit(raw, rule, scratch + start);
    const LogitRow row = edits ? LogitRow(scratch + start, vocabulary) : raw;
    const Candidate peak = edits ? row.largest() : top;
    if (!isfinite(peak.score())) {
      token = Sample::failed;
    } else {
      token = rule.temperature == 0 ? peak.token() : draw(row, vocabulary, peak.score(), rule);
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
            Sample* samples, cudaStream_t stream) {
  sample_kernel<<<static_cast<unsigned>(logits.shape[0]), sampler_threads, 0, stream>>>(
      logits.as<float>(), scratch.as<float>(), static_cast<int>(logits.shape[1]), rules, samples);
}

}  // namespace octavo::ops::cuda
