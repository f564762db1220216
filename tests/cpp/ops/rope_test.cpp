// Bias, head norms, rotation and the write to the cache.

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "core/check.h"
#include "ops/fixture.h"

namespace octavo::ops::testing {
namespace {

constexpr int pages = 5;
constexpr int page_size = 3;
constexpr int max_positions = 50;
constexpr float epsilon = 1e-2F;
constexpr float unwritten = 1.5F;
constexpr float k_scale = 0.25F;
constexpr float v_scale = 0.5F;

struct Layer {
  int heads = 6;
  int kv_heads = 2;
  int head_dim = 64;
  DType format = DType::e4m3;
  bool bias = false;
  bool norms = false;
  bool mixes = false;
  bool heads_first = false;  ///< HND
  std::vector<std::int64_t> slots = {7, 0, -1, 14, 2, -5, 9};

  int tokens() const { return static_cast<int>(slots.size()); }
  int width() const { return (heads + 2 * kv_heads) * head_dim; }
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
  std::vector<float> q_norm = random_values(layer.head_dim, DType::f32, 3, 0.5F);
  std::vector<float> k_norm = random_values(layer.head_dim, DType::f32, 4, 0.5F);
  std::vector<float> rotations = {};
  std::vector<std::int32_t> positions = {};
  std::vector<float> head_scales = {};  ///< of K

  Inputs(const Layer& shape, DType dtype)
      : layer(shape), qkv(random_values(layer.tokens() * layer.width(), dtype, 1)) {
    const int half = layer.head_dim / 2;
    for (int i = 0; i < max_positions * layer.head_dim; ++i) {
      const int position = i / layer.head_dim;
      const double angle = position * std::pow(100.0, -1.0 * (i % half) / half);
      rotations.push_back(i % layer.head_dim < half ? std::cos(angle) : std::sin(angle));
    }
    for (int t = 0; t < layer.tokens(); ++t) positions.push_back(t * 17 % max_positions);
    for (int head = 0; head < layer.kv_heads; ++head) head_scales.push_back(0.7F + head);
  }

  /// `head` counts through Q, K and V.
  std::vector<double> expected(int token, int head) const {
    const int dim = layer.head_dim;
    std::vector<double> x(dim);
    double squares = 0;
    for (int d = 0; d < dim; ++d) {
      x[d] = double{qkv[token * layer.width() + head * dim + d]} +
             (layer.bias ? bias[head * dim + d] : 0);
      squares += x[d] * x[d];
    }
    if (head >= layer.heads + layer.kv_heads) return x;
    for (int d = 0; layer.norms && d < dim; ++d) {
      x[d] *= (head < layer.heads ? q_norm : k_norm)[d] / std::sqrt(squares / dim + epsilon);
    }
    for (int d = 0; d < dim / 2; ++d) {
      const double cos = rotations[positions[token] * dim + d];
      const double sin = rotations[positions[token] * dim + dim / 2 + d];
      const double first = x[d];
      x[d] = first * cos - x[d + dim / 2] * sin;
      x[d + dim / 2] = x[d + dim / 2] * cos + first * sin;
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

class Rope : public OpsTest {
 protected:
  void check(const Layer& layer) {
    SCOPED_TRACE(concat(layer.heads, "/", layer.kv_heads, " heads of ", layer.head_dim, " to ",
                        layer.format, layer.bias ? ", bias" : "", layer.norms ? ", norms" : ""));
    const Inputs inputs(layer, activation_dtype());
    const RopeAndAppend args = upload_arguments(inputs);
    ops->rope_and_append(args);

    const auto qkv = read(args.qkv);
    auto keys = read(args.cache.k);
    auto values = read(args.cache.v);
    // Checks one head of a pool, and then resets it.
    const auto check_stored = [&](std::vector<float>& pool, int offset, double scale,
                                  const std::vector<double>& expected) {
      check_head(&pool[offset], scale, expected, rounding_error(layer.format));
      std::fill_n(&pool[offset], layer.head_dim, unwritten);
    };
    for (int token = 0; token < layer.tokens(); ++token) {
      for (int head = 0; head < layer.heads; ++head) {
        check_head(&qkv[token * layer.width() + head * layer.head_dim], 1,
                   inputs.expected(token, head), 0);
      }
      for (int head = 0; layer.slots[token] >= 0 && head < layer.kv_heads; ++head) {
        const int offset = layer.offset(layer.slots[token], head);
        check_stored(keys, offset, k_scale * inputs.head_scales[head],
                     inputs.expected(token, layer.heads + head));
        check_stored(values, offset, v_scale,
                     inputs.expected(token, layer.heads + layer.kv_heads + head));
      }
    }
    EXPECT_EQ(std::ranges::count(keys, unwritten), std::ssize(keys));
    EXPECT_EQ(std::ranges::count(values, unwritten), std::ssize(values));
  }

  RopeAndAppend upload_arguments(const Inputs& inputs) {
    const Layer& layer = inputs.layer;
    const auto floats = [&](const std::vector<float>& values, bool present = true) {
      return present ? tensor(values, DType::f32, {std::ssize(values)}) : TensorView{};
    };
    const auto pool = [&] {
      const std::vector<float> fill(pages * page_size * layer.kv_heads * layer.head_dim, unwritten);
      return layer.heads_first
                 ? tensor(fill, layer.format, {pages, layer.kv_heads, page_size, layer.head_dim})
                       .transpose(1, 2)
                 : tensor(fill, layer.format, {pages, page_size, layer.kv_heads, layer.head_dim});
    };
    return {.qkv = tensor(inputs.qkv, activation_dtype(), {layer.tokens(), layer.width()}),
            .bias = floats(inputs.bias, layer.bias),
            .q_norm = floats(inputs.q_norm, layer.norms),
            .k_norm = floats(inputs.k_norm, layer.norms),
            .norm_epsilon = epsilon,
            .rotations = tensor(inputs.rotations, DType::f32, {max_positions, layer.head_dim}),
            .mixes_keys = layer.mixes,
            .positions = indices(inputs.positions),
            .slots = indices(layer.slots),
            .cache = {.k = pool(),
                      .v = pool(),
                      .k_scale = {.value = k_scale, .per_head = floats(inputs.head_scales)},
                      .v_scale = {.value = v_scale}}};
  }

 private:
  void check_head(const float* stored, double scale, std::vector<double> expected,
                  double format_error) {
    for (double& value : expected) value /= scale;
    // Half of e4m3's subnormal step, and less for the formats with more range.
    const double underflow = std::min(format_error, 0x1p-4) / 64;
    const double relative = format_error + 1.2 * rounding_error(activation_dtype());
    EXPECT_TRUE(
        all_close({stored, stored + expected.size()}, expected, relative, underflow + 2e-5));
  }
};

TEST_P(Rope, WritesEveryFormatInBothLayouts) {
  for (const DType format : {DType::e4m3, DType::e5m2, DType::bf16, DType::f16}) {
    check({.format = format});
    check({.format = format, .heads_first = true});
  }
}

TEST_P(Rope, AppliesBiasThenNormsAtEveryHeadSize) {
  for (const int head_dim : cases<int>({16, 64, 80, 128, 256}, {2, 24, 72})) {
    for (const int options : {0, 1, 2, 3}) {
      check({.head_dim = head_dim,
             .format = weight_dtype(),
             .bias = (options & 1) != 0,
             .norms = (options & 2) != 0});
    }
  }
}

TEST_P(Rope, MixesQueriesAndKeysAtEveryHeadSize) {
  for (const int head_dim : cases<int>({16, 64, 80, 96, 128, 192, 256}, {2, 24, 72})) {
    check(
        {.heads = 5, .kv_heads = 1, .head_dim = head_dim, .format = weight_dtype(), .mixes = true});
  }
}

TEST_P(Rope, TakesAnyHeadGroup) {
  check({.heads = 1, .kv_heads = 1});
  check({.heads = 71, .kv_heads = 1});
  check({.heads = 40, .kv_heads = 8, .head_dim = 128, .norms = true});
}

TEST_P(Rope, NegativeSlotsAndZeroRowsLeaveThePoolUnchanged) {
  check({.slots = {-1, -1, -100}});
  check({.slots = {}});
}

TEST_P(Rope, LargeValuesSaturate) {
  Inputs inputs({.heads = 1, .kv_heads = 1, .slots = {0}}, activation_dtype());
  std::ranges::fill(inputs.qkv, -1024);
  const RopeAndAppend args = upload_arguments(inputs);
  ops->rope_and_append(args);
  for (const TensorView& pool : {args.cache.k, args.cache.v}) {
    EXPECT_EQ(std::ranges::count(read(pool), -448), 64);
  }
}

TEST_P(Rope, SaturatedWritesAreCountedByEachHeadsScale) {
  const Layer layer{.heads = 1, .kv_heads = 2, .slots = {0, -1, 1}};
  Inputs inputs(layer, activation_dtype());
  std::ranges::fill(inputs.qkv, 0);
  std::ranges::fill(inputs.rotations, 1);       // turns (x, 0) into (x, x)
  const float between = 448 * k_scale * 1.25F;  // the limits of the two heads
  for (int token = 0; token < 3; ++token) {
    float* keys = &inputs.qkv[token * layer.width() + layer.head_dim];
    float* values = keys + 2 * layer.head_dim;
    keys[3] = keys[layer.head_dim + 3] = -between;
    values[0] = 448 * v_scale;
    values[1] = values[40] = values[70] = 480 * v_scale;
  }
  RopeAndAppend args = upload_arguments(inputs);
  args.saturated = indices(std::vector<std::int64_t>{100, 0});
  ops->rope_and_append(args);
  EXPECT_EQ(download(args.saturated.as<std::int64_t>(), 2), (std::vector<std::int64_t>{104, 6}));
}

TEST_P(Rope, AppliesTheScalesThatAProductLeft) {
  if (on_cpu()) return;  // its products leave none
  const Layer layer{.format = weight_dtype(), .bias = true};
  Inputs inputs(layer, activation_dtype());
  const RopeAndAppend plain = upload_arguments(inputs);
  std::vector<float> rows(layer.tokens());
  std::vector<float> columns(layer.width());
  for (int i = 0; i < std::ssize(inputs.qkv); ++i) {
    const float row = rows[i / layer.width()] = 0.5F / (1 << i / layer.width() % 3);
    const float column = columns[i % layer.width()] = 0.5F / (1 << i % layer.width() % 5);
    inputs.qkv[i] /= row * column;
  }
  RopeAndAppend scaled = upload_arguments(inputs);
  scaled.qkv.row_scales = upload(rows);
  scaled.qkv.column_scales = upload(columns);
  ops->rope_and_append(plain);
  ops->rope_and_append(scaled);
  EXPECT_EQ(read(scaled.cache.k), read(plain.cache.k));
  EXPECT_EQ(read(scaled.cache.v), read(plain.cache.v));
}

OCTAVO_TEST_ON(Rope, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
