// Norms, rotation, activation and measures of one row. Compiled once for each instruction set.

#include <algorithm>
#include <bit>
#include <cmath>

#include "device/cpu/simd_codec.h"
#include "ops/cpu/kernels.h"

namespace octavo::ops::cpu {
OCTAVO_SIMD_BEGIN
namespace {

using simd::Floats;
using simd::lanes;
using simd::load;
using simd::store;

void add(float* row, const float* addend, float factor, std::int64_t width) {
  for (std::int64_t i = 0; i < width; i += lanes) {
    const Floats sum =
        simd::fma(load(addend + i, width - i), simd::splat(factor), load(row + i, width - i));
    store(sum, row + i, width - i);
  }
}

void scale(const float* row, float factor, float* out, std::int64_t width) {
  for (std::int64_t i = 0; i < width; i += lanes) {
    store(load(row + i, width - i) * factor, out + i, width - i);
  }
}

float dot(const float* row, const float* other, std::int64_t width) {
  Floats sums = {};
  for (std::int64_t i = 0; i < width; i += lanes) {
    sums = simd::fma(load(row + i, width - i), load(other + i, width - i), sums);
  }
  return simd::sum_of(sums);
}

float mean_square(const float* row, std::int64_t width) {
  return dot(row, row, width) / static_cast<float>(width);
}

void normalize(const float* row, float variance, const float* gains, float* out,
               std::int64_t width) {
  const float factor = 1 / std::sqrt(variance);
  for (std::int64_t i = 0; i < width; i += lanes) {
    store(load(row + i, width - i) * factor * load(gains + i, width - i), out + i, width - i);
  }
}

void norm(const Norm& args, const TensorView& out, std::int64_t row) {
  const std::int64_t width = out.shape[1];
  float* target = row_of(out, row);
  float* sum = args.residual ? row_of(args.residual, row) : target;
  if (!args.residual) {
    scale(row_of(args.update.elements, row), args.factor, sum, width);
  } else if (args.update) {
    add(sum, row_of(args.update.elements, row), args.factor, width);
  }
  if (args.gains) {
    normalize(sum, mean_square(sum, width) + args.epsilon, args.gains.as<float>(), target, width);
  } else if (sum != target) {
    std::copy_n(sum, width, target);
  }
}

void rotate_run(float* run, const float* cosines, const float* sines, std::int64_t half) {
  for (std::int64_t i = 0; i < half; i += lanes) {
    const Floats cos = load(cosines + i, half - i);
    const Floats sin = load(sines + i, half - i);
    const Floats x = load(run + i, half - i);
    const Floats y = load(run + half + i, half - i);
    store(x * cos - y * sin, run + i, half - i);
    store(y * cos + x * sin, run + half + i, half - i);
  }
}

void mix_head(float* head, std::int64_t half) {
  const std::int64_t run = half & -half;
  const auto butterflies = [&](std::int64_t distance, float factor) {
    for (float* low = head; low < head + 2 * half; low += 2 * distance) {
      for (std::int64_t i = 0; i < distance; ++i) {
        const float sum = low[i] + low[i + distance];
        low[i + distance] = (low[i] - low[i + distance]) * factor;
        low[i] = sum * factor;
      }
    }
  };
  for (std::int64_t distance = 1; distance < run; distance *= 2) butterflies(distance, 1);
  butterflies(half, 1 / std::sqrt(static_cast<float>(2 * run)));
}

/// Normalises and rotates a token's queries, or its keys. `part` is 0 or 1 accordingly.
void rotate_heads(const RopeAppend& args, std::int64_t token, int part, float* heads,
                  std::int64_t width) {
  const std::int64_t head_dim = args.cache.k.shape[3];
  const std::int32_t position = args.positions.as<std::int32_t>()[token];
  const float* cosines = args.rotations.as<float>() + position * head_dim;
  const std::int64_t distance = args.pair_distance > 0 ? args.pair_distance : head_dim / 2;
  const TensorView& gains = part == 0 ? args.q_norm : args.k_norm;
  if (gains && args.mean_squares) {
    const float variance = row_of(args.mean_squares, token)[part] + args.norm_epsilon;
    normalize(heads, variance, gains.as<float>(), heads, width);
  }
  for (float* head = heads; head < heads + width; head += head_dim) {
    if (gains && !args.mean_squares) {
      const float variance = mean_square(head, head_dim) + args.norm_epsilon;
      normalize(head, variance, gains.as<float>(), head, head_dim);
    }
    for (std::int64_t pair = 0; pair < head_dim / 2; pair += distance) {
      rotate_run(head + 2 * pair, cosines + pair, cosines + head_dim / 2 + pair, distance);
    }
    if (part == 0 && args.query_scales) {
      scale(head, args.query_scales.as<float>()[position], head, head_dim);
    }
    if (args.mixes_keys) mix_head(head, head_dim / 2);
  }
}

void rotate(const RopeAppend& args, std::int64_t token) {
  const std::int64_t head_dim = args.cache.k.shape[3];
  const std::int64_t kv_width = args.is_query_only ? 0 : args.cache.k.shape[2] * head_dim;
  const std::int64_t q_width = args.qkv.elements.shape[1] - args.gate_width - 2 * kv_width;
  float* queries = row_of(args.qkv.elements, token);
  float* keys = queries + q_width + args.gate_width;
  rotate_heads(args, token, 0, queries, q_width);
  rotate_heads(args, token, 1, keys, kv_width);
  if (!args.norms_values) return;
  float* values = keys + kv_width;
  for (float* head = values; head < values + kv_width; head += head_dim) {
    scale(head, 1 / std::sqrt(mean_square(head, head_dim) + args.norm_epsilon), head, head_dim);
  }
}

/// Both activations are x × sigmoid(y). For GELU that is ½ (1 + tanh(y / 2)) without its
/// cancellation, where y = √(8 / π) × (x + 0.044715 x³).
void gate(std::optional<Activation> activation, const float* gates, const float* values, float* out,
          std::int64_t width) {
  constexpr float root_of_8_by_pi = 1.5957691F;
  for (std::int64_t i = 0; i < width; i += lanes) {
    const Floats x = load(gates + i, width - i);
    const Floats y =
        activation == Activation::gelu_tanh ? root_of_8_by_pi * x * (1 + 0.044715F * x * x) : x;
    const Floats factor = (activation ? x : simd::splat(1)) / (1 + simd::exp2(y * -simd::log2_e));
    store(factor * load(values + i, width - i), out + i, width - i);
  }
}

void clamped_gate(ClampedSwiglu rule, const float* gate_up, float* out, std::int64_t width) {
  const Floats limit = simd::splat(rule.limit);
  for (std::int64_t i = 0; i < width; i += lanes) {
    const Floats x = simd::min(limit, load(gate_up + i, width - i));
    const Floats up = simd::max(-limit, simd::min(limit, load(gate_up + width + i, width - i)));
    store(x / (1 + simd::exp2(x * (rule.slope * -simd::log2_e))) * (up + 1), out + i, width - i);
  }
}

void soft_cap(float* row, float cap, std::int64_t width) {
  for (std::int64_t i = 0; i < width; i += lanes) {
    store(cap * simd::tanh(load(row + i, width - i) / cap), row + i, width - i);
  }
}

int count_above(const float* row, std::int64_t width, float limit) {
  const Floats least = simd::splat(std::nextafter(limit, simd::infinity));
  int count = 0;
  for (std::int64_t i = 0; i < width; i += lanes) {
    const Floats x = load(row + i, width - i);
    count += std::popcount(simd::at_least(simd::max(x, -x), least));
  }
  return count;
}

/// The first of the largest logits, or the last logit if there is no such thing.
int find_top(const float* row, std::int64_t width) {
  Floats peaks = simd::splat(-simd::infinity);
  for (std::int64_t i = 0; i < width; i += lanes) {
    peaks = simd::max(load(row + i, width - i, -simd::infinity), peaks);
  }
  return static_cast<int>(std::find(row, row + width - 1, simd::max_of(peaks)) - row);
}

Comparison compare(const float* reference, const float* logits, std::int64_t vocabulary,
                   std::int32_t target) {
  constexpr float negligible = -1e30F;
  RowPair pair{.reference_top = find_top(reference, vocabulary),
               .top = find_top(logits, vocabulary)};
  Floats reference_mass = {};
  Floats mass = {};
  Floats gap = {};
  for (std::int64_t i = 0; i < vocabulary; i += lanes) {
    const Floats expected =
        load(reference + i, vocabulary - i, negligible) - reference[pair.reference_top];
    const Floats found = load(logits + i, vocabulary - i, negligible) - logits[pair.top];
    const Floats weight = simd::exp2(expected * simd::log2_e);
    reference_mass += weight;
    mass += simd::exp2(found * simd::log2_e);
    gap = simd::fma(weight, expected - found, gap);
  }
  pair.reference_mass = simd::sum_of(reference_mass);
  pair.mass = simd::sum_of(mass);
  pair.gap = simd::sum_of(gap);
  return pair.conclude(logits, target);
}

}  // namespace

constexpr RowKernels row_kernels = {.add = add,
                                    .scale = scale,
                                    .dot = dot,
                                    .mean_square = mean_square,
                                    .normalize = normalize,
                                    .norm = norm,
                                    .rotate = rotate,
                                    .gate = gate,
                                    .clamped_gate = clamped_gate,
                                    .soft_cap = soft_cap,
                                    .count_above = count_above,
                                    .compare = compare};

OCTAVO_SIMD_END
}  // namespace octavo::ops::cpu

OCTAVO_EXPORT_KERNELS(ops::cpu::RowKernels, ops::cpu::row_kernels)
