// The two grouped GEMMs of a mixture of experts.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "ops/experts_checks.h"

namespace octavo::ops::testing {
namespace {

constexpr RoutingRule top_two = {.top_k = 2, .renormalizes = true};
/// Hopper only multiplies by blocks in FP8 where each expert has whole blocks of rows.
constexpr MixtureShape whole_blocks = {.experts = 8, .hidden = 256, .channels = 128};

class Mixtures : public ExpertsTest {
 protected:
  /// A GPU chooses its kernels by the mean number of rows that an expert gets. A mean of 0 stands
  /// for one token.
  void check_means(const Layer& layer, const std::vector<int>& means) {
    for (const int mean : means) {
      Batch batch = random_batch(layer, std::max(1, mean * layer.shape.experts / layer.rule.top_k));
      batch.activation = all_activations[checks_++ / 5 % 2];
      check_mixture(layer, batch);
    }
  }

  /// Routes, multiplies and settles, with nothing but the ops' own work on the stream.
  TensorView run(const Experts& experts, const RoutedTokens& tokens, Scratch& scratch) {
    scratch.clear();
    const Routing routing = ops->route(experts, tokens, scratch);
    return ops->settle(ops->run_experts(experts, routing, Activation::silu, {}, scratch));
  }

  const std::vector<int> all_means = {0, 4, 16, 32, 64, 300};

 private:
  int checks_ = 0;
};

TEST_P(Mixtures, TakeEveryEncoding) {
  const auto shapes = gpu_cases<MixtureShape>({{5, 144, 48}}, {{8, 400, 272}, {5, 384, 192}});
  for_each_generation([&] {
    for (const MixtureShape shape : shapes) {
      for (const Encoding encoding : all_encodings()) {
        check_means(make_layer(shape, top_two, encoding),
                    on_cpu() ? std::vector{0, 16} : all_means);
      }
    }
  });
}

TEST_P(Mixtures, TakeEveryNarrowFormat) {
  const auto shapes = gpu_cases<MixtureShape>({{5, 144, 48}}, {{3, 400, 264}, {4, 2880, 704}});
  for_each_generation([&] {
    for (const MixtureShape shape : shapes) {
      for (const Encoding encoding : narrow_encodings()) {
        check_means(make_layer(shape, top_two, encoding),
                    gpu_cases<int>({0, 16}, {4, 64, 90, 300}));
      }
    }
  });
}

TEST_P(Mixtures, TakeTinyWidths) {
  const auto shapes = cases<MixtureShape>({{8, 32, 48}, {3, 48, 32}}, {{3, 1, 1}, {4, 37, 131}});
  for (const MixtureShape shape : shapes) {
    for (const Encoding encoding :
         on_cpu() ? std::vector{Encoding{}, block_fp8} : main_encodings()) {
      check_means(make_layer(shape, top_two, encoding), all_means);
    }
  }
}

// 704 and 2,880 are no multiples of a block, so the up half starts within one.
TEST_P(Mixtures, TakeTheWidthsOfRealModels) {
  if (on_cpu()) return check_means(make_layer({2, 2880, 704}, top_two, block_fp8), {0, 16});
  for (const MixtureShape shape : {MixtureShape{8, 2880, 704},
                                   {8, 704, 2880},
                                   {4, 2880, 2880},
                                   {8, 2048, 768},
                                   {8, 2048, 704}}) {
    for (const Encoding encoding : main_encodings()) {
      check_means(make_layer(shape, top_two, encoding), all_means);
    }
  }
}

TEST_P(Mixtures, TakeARealWidthOnOlderGpus) {
  if (on_cpu()) return;
  for_each_generation([&] {
    for (const Encoding encoding : {Encoding{}, {Scales::rows, Rounding::per_row}, block_fp8}) {
      check_means(make_layer({4, 2880, 704}, top_two, encoding), all_means);
    }
  });
}

TEST_P(Mixtures, TakeManyExperts) {
  for (const Encoding encoding : {Encoding{}, {Scales::rows, Rounding::per_row}, block_fp8}) {
    const RoutingRule rule = {.top_k = max_top_k, .scoring = Scoring::sigmoid, .factor = 0.2F};
    check_means(make_layer({max_experts, 32, 16}, rule, encoding), {0, 1});
    if (on_cpu()) continue;
    check_means(make_layer({160, 256, 128}, rule, encoding), all_means);
    check_means(make_layer({128, 2048, 768}, {.top_k = 8, .renormalizes = true}, encoding),
                {0, 1, 4, 16, 64});
  }
}

// A GPU's quick norm takes up to 8 choices and 4,096 columns.
TEST_P(Mixtures, WeighASharedExpertByItsGate) {
  const auto shapes =
      gpu_cases<MixtureShape>({{20, 144, 48}}, {{20, 2048, 128}, {12, 4224, 128}, {12, 8448, 128}});
  for (const MixtureShape shape : shapes) {
    for (const Encoding encoding : {Encoding{}, block_fp8}) {
      Layer layer = make_layer(shape, {}, encoding);
      layer.shared_gate = on_grid(0x1p-6F, random_values(shape.hidden, DType::f32, 16, 0.03F));
      for (const int top_k : {8, 10}) {
        layer.rule = {.top_k = top_k, .renormalizes = true};
        for (const int tokens : {1, 3, 40}) {
          Batch batch = random_batch(layer, tokens);
          batch.x = on_grid(0x1p-4F, std::move(batch.x));  // so that the gate's logit is exact
          check_mixture(layer, batch);
        }
      }
    }
  }
}

// The mean is then no guide to the largest group.
TEST_P(Mixtures, OneExpertMayGetEveryTokenAndAnotherNone) {
  for_each_generation([&] {
    for (const Encoding encoding : on_cpu() ? std::vector{Encoding{}} : main_encodings()) {
      for (const int top_k : {1, 3}) {
        Layer layer = make_layer(whole_blocks, {.top_k = top_k, .renormalizes = true}, encoding);
        layer.choice_bias.assign(whole_blocks.experts, 0);
        layer.choice_bias[0] = -10;
        layer.choice_bias[6] = 10;
        check_means(layer, gpu_cases<int>({0, 4, 16}, {32, 64, 300}));
      }
    }
  });
}

TEST_P(Mixtures, PaddingAndNanStayInTheirRows) {
  for_each_generation([&] {
    for (const Encoding encoding : main_encodings()) {
      const Layer layer = make_layer(whole_blocks, top_two, encoding);
      for (const int tokens : gpu_cases<int>({4, 33}, {16, 130, 1200})) {
        Batch batch = random_batch(layer, tokens);
        batch.presence.assign(tokens, -1);
        check_mixture(layer, batch);
        for (int i = 0; i < tokens; ++i) batch.presence[i] = i % 3 == 0 ? -1 : i;
        batch.nan_token = 1;
        batch.x[whole_blocks.hidden + 130] = NAN;
        check_mixture(layer, batch);
      }
    }
  });
}

TEST_P(Mixtures, AScratchServesFewerTokensThanItWasMadeFor) {
  for_each_generation([&] {
    for (const Encoding encoding : on_cpu() ? std::vector{Encoding{}} : main_encodings()) {
      const Layer layer = make_layer(whole_blocks, top_two, encoding);
      for (const int tokens : gpu_cases<int>({1, 31}, {16, 65, 128, 257})) {
        for (const int declared : {tokens + 1, 2 * tokens + 3, 1200}) {
          Batch batch = random_batch(layer, tokens);
          batch.declared_tokens = declared;
          check_mixture(layer, batch);
        }
      }
    }
  });
}

TEST_P(Mixtures, TakeZeroTokens) {
  const Layer layer = make_layer({}, top_two, {});
  const Experts experts = experts_of(layer);
  const TensorView none = activations({}, 0, layer.shape.hidden);
  EXPECT_EQ(run(experts, {none}, scratch_for(ops->experts_need(experts, 0))).shape, none.shape);
}

TEST_P(Mixtures, AGraphFollowsNewTokensThroughAUsedScratch) {
  for (const Encoding encoding : {Encoding{}, {Scales::rows, Rounding::per_row}, block_fp8}) {
    const Layer layer = make_layer(whole_blocks, top_two, encoding);
    for (const int tokens : gpu_cases<int>({1, 33}, {16, 256, 1200})) {
      const Case scope(*this, concat(tokens, " tokens, ", encoding));
      const Experts experts = experts_of(layer);
      const ScratchNeed need = ops->experts_need(experts, tokens);
      Scratch& scratch = scratch_for(need);
      const TensorView x = activations(random_batch(layer, tokens).x, tokens, whole_blocks.hidden);
      const TensorView out = run(experts, {x}, scratch);
      const auto graph = driver().capture(stream(), [&] { run(experts, {x}, scratch); });
      for (const int seed : {1, 2}) {
        const auto values = random_values(tokens * whole_blocks.hidden, weight_dtype(), 100 + seed);
        const TensorView fresh = activations(values, tokens, whole_blocks.hidden);
        driver().copy(x.data, fresh.data, x.elements() * size_of(x.dtype), stream());
        graph(stream());
        EXPECT_TRUE(read(out) == read(run(experts, {fresh}, scratch_for(need))));
      }
    }
  }
}

/// Some races show only in a chain of layers, where each kernel starts beside the ones before it.
TEST_P(Mixtures, GiveTheSameBitsEveryTimeOnABusyGpu) {
  if (on_cpu()) return;
  constexpr int count = 128;
  constexpr int hidden = 2048;
  constexpr int channels = 768;
  const auto router = maker->random({count, hidden}, {weight_dtype()}, 0.02F, 1);
  const auto gate_up = random_blocks({2 * channels, hidden, count});
  const auto down = random_blocks({hidden, channels, count});
  const Experts experts = {{.top_k = 8, .renormalizes = true}, *router, {}, *gate_up, *down};
  const TensorView gains = floats(std::vector<float>(hidden, 1));
  for (const int tokens : {4, 16, 104, 400, 1024}) {
    const Case scope(*this, concat(tokens, " tokens"));
    const auto values = random_values(tokens * hidden, weight_dtype(), 2, 8);
    const TensorView start = activations(values, tokens, hidden);
    const TensorView residual = activations(values, tokens, hidden);
    const TensorView x = activations(values, tokens, hidden);
    const ScratchNeed need = ops->experts_need(experts, tokens);
    const std::array scratches = {&scratch_for(need), &scratch_for(need)};
    const auto layers = driver().capture(stream(), [&] {
      driver().copy(residual.data, start.data, start.elements() * size_of(start.dtype), stream());
      Norm norm = {.residual = residual, .gains = gains};
      for (int layer = 0; layer < 48; ++layer) {
        Scratch& scratch = *scratches[layer % 2];
        scratch.clear();
        const Routing routing = ops->route(experts, {.x = x, .norm = norm}, scratch);
        norm.update = ops->run_experts(experts, routing, Activation::silu, {}, scratch);
      }
    });
    layers(stream());
    const std::vector<float> first = read(residual);
    for (int run = 1; run < 5; ++run) {
      layers(stream());
      ASSERT_TRUE(read(residual) == first) << "run " << run;
    }
  }
}

// The smallest shapes that reach each kernel, for compute-sanitizer.
TEST_P(Mixtures, Sanitize) {
  if (on_cpu()) return;
  for_each_generation([&] {
    for (const Encoding encoding : main_encodings()) {
      check_means(make_layer({3, 272, 144}, top_two, encoding), {0, 64});
      const Layer layer = make_layer(whole_blocks, top_two, encoding);
      check_means(layer, all_means);
      Batch padded = random_batch(layer, 5);
      padded.presence = {0, -1, 1, 2, -1};
      check_mixture(layer, padded);
      const Layer many = make_layer({20, 256, 128}, top_two, encoding);
      for (const int tokens : {1, 2}) check_mixture(many, random_batch(many, tokens));
    }
    for (const Encoding encoding : narrow_encodings())
      check_means(make_layer({3, 272, 144}, top_two, encoding), {0, 16, 90});
  });
}

OCTAVO_TEST_ON(Mixtures, "cpu", "cuda");

/// Stacks whose offsets need more than 32 bits. A bias sends tokens to the experts that show it.
class HugeStacks : public ExpertsTest {
 protected:
  void SetUp() override {
    if (weight_dtype() != DType::bf16) GTEST_SKIP() << "one type is enough";
    ExpertsTest::SetUp();
  }

  static void favour(Layer& layer, const std::vector<int>& experts) {
    layer.rule = {.top_k = static_cast<int>(experts.size()), .renormalizes = true};
    layer.choice_bias.assign(layer.shape.experts, 0);
    for (const int expert : experts) layer.choice_bias[expert] = 10;
  }
};

TEST_P(HugeStacks, AreLoadedPast4GiB) {
  // An expert's gate and up take 32 MiB, so expert 64 starts at 2^31 bytes, and 128 at 2^32.
  Layer layer = describe_layer({130, 4096, 2048}, {}, {});
  favour(layer, {0, 64, 129});
  if (on_cpu()) layer.down.encoding = {Scales::rows};  // which halves its memory
  // The other experts are zeros, which are quicker to make.
  const auto load = [&](const Weights& stack) {
    const RowSource source = stack.source();
    const std::int64_t row_bytes = stack.shape.columns * size_of(source.dtype);
    const auto read_rows = [&](std::int64_t first, std::int64_t count, void* target) {
      std::memset(target, 0, count * row_bytes);
      for (std::int64_t i = 0; i < count; ++i) {
        if (layer.choice_bias[(first + i) / stack.shape.rows] == 0) continue;
        source.read(first + i, 1, static_cast<std::byte*>(target) + i * row_bytes);
      }
    };
    return maker->load(stack.shape, stack.format(), {source.dtype, read_rows});
  };
  layer.gate_up_matrix = load(layer.gate_up);
  layer.down_matrix = load(layer.down);
  ASSERT_GT(layer.gate_up_matrix->bytes(), 1ULL << 32);
  check_mixture(layer, random_batch(layer, 2));
}

TEST_P(HugeStacks, AreDrawnAndMultipliedPast4GiB) {
  if (on_cpu()) GTEST_SKIP() << "takes 14 GB";
  for_each_generation([&] {
    for (const Encoding encoding : {Encoding{}, {Scales::rows, Rounding::per_row}, block_fp8}) {
      const int experts = encoding.scales == Scales::none ? 256 : 512;
      Layer layer = make_layer({experts, 4096, 2176}, {}, encoding);
      ASSERT_GT(layer.down_matrix->bytes(), 1ULL << 32);
      // Those in which either stack passes 2^31 and 2^32 bytes, the next ones, and both ends.
      std::vector<int> favoured = {0, experts - 1};
      for (const int quarters : {1, 2, 4}) {
        const int expert = experts * 4 * quarters / 17;
        favoured.insert(favoured.end(), {expert, expert + 1});
      }
      favour(layer, favoured);
      // Padding raises the mean rows that kernels are chosen by, at little cost to the host.
      for (const int mean : {0, 32, 130}) {
        Batch batch = random_batch(layer, std::max(2, mean * experts / layer.rule.top_k));
        for (int i = 0; i < batch.tokens; ++i) batch.presence.push_back(i % 50 == 0 ? 0 : -1);
        check_mixture(layer, batch);
      }
    }
  });
}

OCTAVO_TEST_ON(HugeStacks, "cpu", "cuda");

}  // namespace
}  // namespace octavo::ops::testing
