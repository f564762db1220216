// The options of `rope_append` that change which columns it takes, and what it does to values.

#include <algorithm>

#include "ops/rope_model.h"

namespace octavo::ops::testing::rope {
namespace {

class RopeOptions : public OpsTest {
 protected:
  /// Q is followed by the first `gate_width` of its own columns again, and then by K and V if any.
  /// If it `is_unsettled`, the elements are twice the values, and scales halve them.
  RopeAppend run(const Inputs& inputs, RopeAppend args, bool is_unsettled = false) {
    const int q_width = layer.heads * layer.head_dim;
    std::vector<float> qkv;
    for (auto row = inputs.qkv.begin(); row != inputs.qkv.end(); row += layer.width()) {
      qkv.insert(qkv.end(), row, row + q_width);
      qkv.insert(qkv.end(), row, row + args.gate_width);
      if (!args.is_query_only) qkv.insert(qkv.end(), row + q_width, row + layer.width());
    }
    const auto pool = [&] {
      const std::vector<float> fill(pages * page_size * layer.kv_heads * layer.head_dim, unwritten);
      return tensor(fill, layer.format, {pages, page_size, layer.kv_heads, layer.head_dim});
    };
    const std::int64_t width = std::ssize(qkv) / layer.tokens();
    if (is_unsettled) {
      for (float& value : qkv) value *= 2;
      args.qkv.column_scales = upload(std::vector(width, 0.5F));
    }
    args.qkv.elements = activations(qkv, layer.tokens(), width);
    args.q_norm = floats(inputs.q_norm);
    if (!args.is_query_only) args.k_norm = floats(inputs.k_norm);
    args.norm_epsilon = epsilon;
    args.rotations = tensor(inputs.rotations, DType::f32, {max_positions, layer.head_dim});
    args.mixes_keys = true;
    args.positions = indices(inputs.positions);
    args.slots = indices(layer.slots);
    args.cache = {.k = pool(), .v = pool()};
    ops->rope_append(args);
    return args;
  }

  /// So many columns of each row, from `first` on.
  std::vector<float> columns(const std::vector<float>& all, int first, int count) const {
    std::vector<float> some;
    for (auto row = all.begin(); row != all.end(); row += std::ssize(all) / layer.tokens()) {
      some.insert(some.end(), row + first, row + first + count);
    }
    return some;
  }

  std::vector<float> queries(const RopeAppend& args) {
    return columns(read(args.qkv.elements), 0, layer.heads * layer.head_dim);
  }

  /// Calls `check` with each `layer`. A GPU has one kernel for few heads and another for many.
  void for_each_layer(const std::function<void(const Inputs&)>& check) {
    for (const int head_dim : {64, 80, 512}) {
      for (const int tokens : {7, 140}) {
        const Case scope(*this, concat(tokens, " tokens, heads of ", head_dim));
        layer = {.head_dim = head_dim, .format = DType::f16, .norms = Norms::by_head};
        layer.slots.resize(tokens, -1);
        check(Inputs(layer, activation_dtype()));
      }
    }
  }

  Layer layer;
};

TEST_P(RopeOptions, GatesGetTheirValuesAndChangeNothingElse) {
  for_each_layer([&](const Inputs& inputs) {
    const int width = layer.heads * layer.head_dim;
    const RopeAppend plain = run(inputs, {});
    for (const bool is_unsettled : gpu_cases<bool>({false}, {true})) {
      const RopeAppend gated = run(inputs, {.gate_width = width}, is_unsettled);
      EXPECT_EQ(columns(read(gated.qkv.elements), width, width), columns(inputs.qkv, 0, width));
      EXPECT_EQ(queries(gated), queries(plain));
      EXPECT_EQ(read(gated.cache.k), read(plain.cache.k));
      EXPECT_EQ(read(gated.cache.v), read(plain.cache.v));
    }
  });
}

TEST_P(RopeOptions, QueriesAloneLeaveTheCacheAsItIs) {
  for_each_layer([&](const Inputs& inputs) {
    const RopeAppend alone = run(inputs, {.norms_values = true, .is_query_only = true});
    EXPECT_EQ(queries(alone), queries(run(inputs, {})));
    for (const TensorView& pool : {alone.cache.k, alone.cache.v}) {
      EXPECT_EQ(std::ranges::count(read(pool), unwritten), pool.elements());
    }
  });
}

// Every device norms in float32, so only the cache rounds.
TEST_P(RopeOptions, EachHeadOfValuesIsNormed) {
  for_each_layer([&](const Inputs& inputs) {
    const RopeAppend plain = run(inputs, {});
    const RopeAppend normed = run(inputs, {.norms_values = true});
    EXPECT_EQ(queries(normed), queries(plain));
    EXPECT_EQ(read(normed.cache.k), read(plain.cache.k));
    const int width = layer.kv_heads * layer.head_dim;
    const std::vector<double> values = rms_norm(columns(inputs.qkv, layer.width() - width, width),
                                                std::vector<float>(layer.head_dim, 1), epsilon);
    std::vector<double> expected(normed.cache.v.elements(), unwritten);
    for (int token = 0; token < layer.tokens(); ++token) {
      if (layer.slots[token] < 0) continue;
      std::copy_n(&values[token * width], width, &expected[layer.offset(layer.slots[token], 0)]);
    }
    EXPECT_TRUE(all_close(read(normed.cache.v), expected, rounding_error(layer.format), 1e-5));
  });
}

OCTAVO_TEST_ON(RopeOptions, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing::rope
