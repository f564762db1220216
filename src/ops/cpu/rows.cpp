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

void add_to(float* row, const float* addend, std::int64_t width) {
  for (std::int64_t i = 0; i < width; i += lanes) {
    store(load(row + i, width - i) + load(addend + i, width - i), row + i, width - i);
  }
}

void rms_norm(const float* row, const float* weight, float epsilon, float* out,
              std::int64_t width) {
  Floats squares = {};
  for (std::int64_t i = 0; i < width; i += lanes) {
    const Floats x = load(row + i, width - i);
    squares = simd::fma(x, x, squares);
  }
  const float scale = 1 / std::sqrt(simd::sum_of(squares) / static_cast<float>(width) + epsilon);
  for (std::int64_t i = 0; i < width; i += lanes) {
    store(load(row + i, width - i) * scale * load(weight + i, width - i), out + i, width - i);
  }
}

void add_and_norm(float* residual, const float* update, const float* weight, float epsilon,
                  float* out, std::int64_t width) {
  if (update) add_to(residual, update, width);
  rms_norm(residual, weight, epsilon, out, width);
}

void rotate_head(float* head, const float* rotation, std::int64_t half) {
  for (std::int64_t i = 0; i < half; i += lanes) {
    const Floats cos = load(rotation + i, half - i);
    const Floats sin = load(rotation + half + i, half - i);
    const Floats x = load(head + i, half - i);
    const Floats y = load(head + half + i, half - i);
    store(x * cos - y * sin, head + i, half - i);
    store(y * cos + x * sin, head + half + i, half - i);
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

void rotate(const RopeAndAppend& args, std::int64_t token) {
  const std::int64_t width = args.qkv.shape[1];
  const std::int64_t head_dim = args.cache.k.shape[3];
  const std::int64_t kv_width = args.cache.k.shape[2] * head_dim;
  float* row = args.qkv.as<float>() + token * width;
  const float* rotation =
      args.rotations.as<float>() + args.positions.as<std::int32_t>()[token] * head_dim;

  if (args.bias) add_to(row, args.bias.as<float>(), width);
  for (std::int64_t start = 0; start < width - kv_width; start += head_dim) {
    float* head = row + start;
    const TensorView& norm = start < width - 2 * kv_width ? args.q_norm : args.k_norm;
    if (norm) rms_norm(head, norm.as<float>(), args.norm_epsilon, head, head_dim);
    rotate_head(head, rotation, head_dim / 2);
    if (args.mixes_keys) mix_head(head, head_dim / 2);
  }
}

void silu_and_multiply(const float* gate, const float* up, float* out, std::int64_t width) {
  for (std::int64_t i = 0; i < width; i += lanes) {
    const Floats x = load(gate + i, width - i);
    store(x / (1 + simd::exp2(x * -simd::log2_e)) * load(up + i, width - i), out + i, width - i);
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

constexpr RowKernels row_kernels = {.add_and_norm = add_and_norm,
                                    .rotate = rotate,
                                    .silu_and_multiply = silu_and_multiply,
                                    .count_above = count_above,
                                    .compare = compare};

OCTAVO_SIMD_END
}  // namespace octavo::ops::cpu

OCTAVO_EXPORT_KERNELS(ops::cpu::RowKernels, ops::cpu::row_kernels)
