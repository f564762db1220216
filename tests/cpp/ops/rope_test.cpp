// Bias, norms of queries and keys, rotation and the write to the cache.

#include <algorithm>

#include "core/check.h"
#include "ops/fixture.h"
#include "ops/rope_model.h"

namespace octavo::ops::testing::rope {
namespace {

class Rope : public OpsTest {
 protected:
  void check(const Layer& layer) {
    const Case scope(
        *this, concat(layer.tokens(), " tokens, ", layer.heads, "/", layer.kv_heads, " heads of ",
                      layer.head_dim, " to ", layer.format, layer.bias ? ", bias" : "", ", norms ",
                      static_cast<int>(layer.norms), layer.scales_queries ? ", query scales" : "",
                      ", GEMM depth ", layer.gemm_depth));
    const Inputs inputs(layer, activation_dtype());
    const RopeAppend args = upload_arguments(inputs);
    ops->rope_append(args);

    const auto qkv = read(args.qkv.elements);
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

  RopeAppend upload_arguments(const Inputs& inputs) {
    const Layer& layer = inputs.layer;
    const Result qkv = upload_qkv(inputs);
    TensorView mean_squares;
    if (layer.norms == Norms::whole_width) {
      mean_squares = blank(DType::f32, {layer.tokens(), mean_square_columns});
      ops->mean_squares(qkv, layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim,
                        mean_factor, mean_squares);
    }
    const bool has_norms = layer.norms != Norms::none;
    const auto pool = [&] {
      const std::vector<float> fill(pages * page_size * layer.kv_heads * layer.head_dim, unwritten);
      return layer.heads_first
                 ? tensor(fill, layer.format, {pages, layer.kv_heads, page_size, layer.head_dim})
                       .transpose(1, 2)
                 : tensor(fill, layer.format, {pages, page_size, layer.kv_heads, layer.head_dim});
    };
    return {.qkv = qkv,
            .q_norm = has_norms ? floats(inputs.q_norm) : TensorView{},
            .k_norm = has_norms ? floats(inputs.k_norm) : TensorView{},
            .mean_squares = mean_squares,
            .norm_epsilon = epsilon,
            .rotations = tensor(inputs.rotations, DType::f32, {max_positions, layer.head_dim}),
            .pair_distance = layer.pair_distance,
            .query_scales = layer.scales_queries ? floats(inputs.query_scales) : TensorView{},
            .mixes_keys = layer.mixes,
            .positions = indices(inputs.positions),
            .slots = indices(layer.slots),
            .cache = {.k = pool(),
                      .v = pool(),
                      .k_scale = {.value = k_scale, .per_head = floats(inputs.head_scales)},
                      .v_scale = {.value = v_scale}}};
  }

 private:
  Result upload_qkv(const Inputs& inputs) {
    const Layer& layer = inputs.layer;
    if (layer.gemm_depth > 0) {
      gemm_ = selection(inputs.qkv, layer.tokens(), layer.width(), layer.gemm_depth);
      return ops->linear({gemm_.x}, *gemm_.weights,
                         {.bias = layer.bias ? floats(inputs.bias) : TensorView{}},
                         scratch_for(ops->linear_need(*gemm_.weights, layer.tokens())));
    }
    std::vector<float> values = inputs.qkv;
    const bool is_added = layer.bias && on_cpu();  // whose results are always settled
    for (int i = 0; is_added && i < std::ssize(values); ++i) {
      values[i] += inputs.bias[i % layer.width()];
    }
    return {.elements = activations(values, layer.tokens(), layer.width()),
            .bias = layer.bias && !is_added ? upload(inputs.bias) : nullptr};
  }

  void check_head(const float* stored, double scale, std::vector<double> expected,
                  double format_error) {
    for (double& value : expected) value /= scale;
    // Half of e4m3's subnormal step, and less for the formats with more range.
    const double underflow = std::min(format_error, 0x1p-4) / 64;
    const double relative = format_error + 1.2 * rounding_error(activation_dtype());
    EXPECT_TRUE(
        all_close({stored, stored + expected.size()}, expected, relative, underflow + 2e-5));
  }

  Selection gemm_;
};

TEST_P(Rope, WritesEveryFormatInBothLayouts) {
  for (const DType format : {DType::e4m3, DType::e5m2, DType::bf16, DType::f16}) {
    check({.format = format});
    check({.format = format, .heads_first = true});
  }
}

TEST_P(Rope, AppliesBiasThenNormsAtEveryHeadSize) {
  for (const int head_dim : cases<int>({16, 64, 80, 128, 256, 512}, {2, 24, 72})) {
    for (const Norms norms : {Norms::none, Norms::by_head, Norms::whole_width}) {
      for (const bool bias : {false, true}) {
        check({.head_dim = head_dim, .format = weight_dtype(), .bias = bias, .norms = norms});
      }
    }
  }
}

TEST_P(Rope, ScalesEachQueryByItsPosition) {
  for (const int head_dim : {64, 80, 256}) {
    check({.head_dim = head_dim, .scales_queries = true});
    check({.head_dim = head_dim, .norms = Norms::by_head, .scales_queries = true, .mixes = true});
  }
}

// On Hopper the deep GEMM is split, and 70 tokens are too many to stream.
TEST_P(Rope, ReadsWhatAGemmWithABiasLeft) {
  std::vector<std::int64_t> many(70, -1);
  many[69] = 3;
  for (const Norms norms : {Norms::none, Norms::by_head, Norms::whole_width}) {
    for (const int depth : {8, 4224}) {
      check({.format = weight_dtype(), .bias = true, .norms = norms, .gemm_depth = depth});
    }
    check(
        {.format = weight_dtype(), .bias = true, .norms = norms, .gemm_depth = 72, .slots = many});
  }
}

TEST_P(Rope, MixesQueriesAndKeysAtEveryHeadSize) {
  for (const int head_dim : cases<int>({16, 64, 80, 96, 128, 192, 256, 512}, {2, 24, 72})) {
    check(
        {.heads = 5, .kv_heads = 1, .head_dim = head_dim, .format = weight_dtype(), .mixes = true});
  }
}

// 200 tokens take a GPU's other version of the kernel.
TEST_P(Rope, TurnsPairsWithinEachRunOfAHead) {
  std::vector<std::int64_t> many(200, -1);
  many[199] = 3;
  for (const int head_dim : {256, 512}) {
    Layer layer{.heads = 2, .head_dim = head_dim, .pair_distance = 64, .bias = true};
    check(layer);
    layer.norms = Norms::by_head;
    layer.mixes = true;
    check(layer);
    layer.mixes = false;
    layer.slots = many;
    check(layer);
  }
}

TEST_P(Rope, TakesAnyHeadGroup) {
  check({.heads = 1, .kv_heads = 1});
  check({.heads = 71, .kv_heads = 1});
  check({.heads = 40, .kv_heads = 8, .head_dim = 128, .norms = Norms::by_head});
  check({.heads = 40, .kv_heads = 8, .head_dim = 128, .norms = Norms::whole_width});
}

TEST_P(Rope, NegativeSlotsAndZeroRowsLeaveThePoolUnchanged) {
  check({.slots = {-1, -1, -100}});
  check({.slots = {}});
}

TEST_P(Rope, LargeValuesSaturate) {
  Inputs inputs({.heads = 1, .kv_heads = 1, .slots = {0}}, activation_dtype());
  std::ranges::fill(inputs.qkv, -1024);
  const RopeAppend args = upload_arguments(inputs);
  ops->rope_append(args);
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
  RopeAppend args = upload_arguments(inputs);
  args.saturated = indices(std::vector<std::int64_t>{100, 0});
  ops->rope_append(args);
  EXPECT_EQ(download(args.saturated.as<std::int64_t>(), 2), (std::vector<std::int64_t>{104, 6}));
}

TEST_P(Rope, AppliesTheScalesThatAGemmLeft) {
  if (on_cpu()) return;  // its GEMMs leave none
  const Layer layer{.format = weight_dtype(), .bias = true};
  Inputs inputs(layer, activation_dtype());
  const RopeAppend plain = upload_arguments(inputs);
  std::vector<float> rows(layer.tokens());
  std::vector<float> columns(layer.width());
  for (int i = 0; i < std::ssize(inputs.qkv); ++i) {
    const float row = rows[i / layer.width()] = 0.5F / (1 << i / layer.width() % 3);
    const float column = columns[i % layer.width()] = 0.5F / (1 << i % layer.width() % 5);
    inputs.qkv[i] /= row * column;
  }
  RopeAppend scaled = upload_arguments(inputs);
  scaled.qkv.row_scales = upload(rows);
  scaled.qkv.column_scales = upload(columns);
  ops->rope_append(plain);
  ops->rope_append(scaled);
  EXPECT_EQ(read(scaled.cache.k), read(plain.cache.k));
  EXPECT_EQ(read(scaled.cache.v), read(plain.cache.v));
}

OCTAVO_TEST_ON(Rope, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing::rope
