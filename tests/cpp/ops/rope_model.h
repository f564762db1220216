#pragma once

// What `rope_append` should compute, in plain loops over doubles.

#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

#include "ops/fixture.h"

namespace octavo::ops::testing::rope {

constexpr int pages = 5;
constexpr int page_size = 3;
constexpr int max_positions = 50;
constexpr float epsilon = 1e-2F;
constexpr float unwritten = 1.5F;
constexpr float k_scale = 0.25F;
constexpr float v_scale = 0.5F;
constexpr float mean_factor = 0.5F;  ///< as on one of two ranks

enum class Norms : std::uint8_t { none, by_head, whole_width };

struct Layer {
  int heads = 6;
  int kv_heads = 2;
  int head_dim = 64;
  int pair_distance = head_dim / 2;
  DType format = DType::e4m3;
  bool bias = false;
  Norms norms = Norms::none;
  bool scales_queries = false;
  bool mixes = false;
  bool heads_first = false;  ///< HND
  int gemm_depth = 0;        ///< if positive, QKV and its bias come from a GEMM
  std::vector<std::int64_t> slots = {7, 0, -1, 14, 2, -5, 9};

  int tokens() const { return static_cast<int>(slots.size()); }
  int width() const { return (heads + 2 * kv_heads) * head_dim; }
  /// The gains of a norm of so many heads.
  int gains(int count) const { return (norms == Norms::whole_width ? count : 1) * head_dim; }
  int offset(std::int64_t slot, int head) const {
    const auto row = heads_first
                         ? (slot / page_size * kv_heads + head) * page_size + slot % page_size
                         : slot * kv_heads + head;
    return static_cast<int>(row) * head_dim;
  }
};

/// A layer's host inputs, and what plain loops make of them.
struct Inputs {
  Layer layer;
  std::vector<float> qkv;
  std::vector<float> bias = random_values(layer.width(), DType::f32, 2);
  std::vector<float> q_norm = random_values(layer.gains(layer.heads), DType::f32, 3, 0.5F);
  std::vector<float> k_norm = random_values(layer.gains(layer.kv_heads), DType::f32, 4, 0.5F);
  std::vector<float> query_scales = random_values(max_positions, DType::f32, 5, 0.5F);
  std::vector<float> rotations = {};
  std::vector<std::int32_t> positions = {};
  std::vector<float> head_scales = {};  ///< of K

  Inputs(const Layer& shape, DType dtype)
      : layer(shape), qkv(random_values(layer.tokens() * layer.width(), dtype, 1)) {
    if (layer.gemm_depth > 0) {  // which then has nothing to round
      qkv = on_grid(0x1p-4F, qkv);
      bias = on_grid(0x1p-4F, bias);
    }
    const int half = layer.head_dim / 2;
    for (int i = 0; i < max_positions * layer.head_dim; ++i) {
      const int position = i / layer.head_dim;
      const double angle = position * std::pow(100.0, -1.0 * (i % half) / half);
      rotations.push_back(i % layer.head_dim < half ? std::cos(angle) : std::sin(angle));
    }
    for (int t = 0; t < layer.tokens(); ++t) positions.push_back(t * 17 % max_positions);
    for (int head = 0; head < layer.kv_heads; ++head) head_scales.push_back(0.7F + head);
  }

  double biased(int token, int column) const {
    return double{qkv[token * layer.width() + column]} + (layer.bias ? bias[column] : 0);
  }

  /// Norms `x`, which is a query or key head.
  void normalize(int token, int head, std::vector<double>& x) const {
    const int dim = layer.head_dim;
    const bool is_query = head < layer.heads;
    const bool is_whole = layer.norms == Norms::whole_width;
    const int first = !is_whole ? head : is_query ? 0 : layer.heads;
    const int width = layer.gains(is_query ? layer.heads : layer.kv_heads);
    double squares = 0;
    for (int i = 0; i < width; ++i) squares += std::pow(biased(token, first * dim + i), 2);
    const double root = std::sqrt((is_whole ? mean_factor : 1) * squares / width + epsilon);
    for (int d = 0; d < dim; ++d)
      x[d] *= (is_query ? q_norm : k_norm)[(head - first) * dim + d] / root;
  }

  /// `head` counts through Q, K and V.
  std::vector<double> expected(int token, int head) const {
    const int dim = layer.head_dim;
    std::vector<double> x(dim);
    for (int d = 0; d < dim; ++d) x[d] = biased(token, head * dim + d);
    if (head >= layer.heads + layer.kv_heads) return x;
    if (layer.norms != Norms::none) normalize(token, head, x);
    const int distance = layer.pair_distance;
    for (int pair = 0; pair < dim / 2; ++pair) {
      const double cos = rotations[positions[token] * dim + pair];
      const double sin = rotations[positions[token] * dim + dim / 2 + pair];
      const int d = pair / distance * 2 * distance + pair % distance;
      const double first = x[d];
      x[d] = first * cos - x[d + distance] * sin;
      x[d + distance] = x[d + distance] * cos + first * sin;
    }
    if (layer.scales_queries && head < layer.heads) {
      for (double& value : x) value *= query_scales[positions[token]];
    }
    return layer.mixes ? mixed(x) : x;
  }

  static std::vector<double> mixed(const std::vector<double>& x) {
    const auto half = static_cast<unsigned>(x.size() / 2);
    const unsigned run = 1U << std::countr_zero(half);
    const auto place = [&](unsigned d) { return d / half * run + d % run; };
    std::vector<double> out(x.size());
    for (unsigned d = 0; d < 2 * half; ++d) {
      for (unsigned e = 0; e < 2 * half; ++e) {
        if (d % half / run != e % half / run) continue;
        out[d] += (std::popcount(place(d) & place(e)) % 2 ? -x[e] : x[e]) / std::sqrt(2 * run);
      }
    }
    return out;
  }
};

}  // namespace octavo::ops::testing::rope
