// The gated delta rule: its values, its blocks, and bits that depend on a request alone.

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "ops/delta_model.h"

namespace octavo::ops::testing::delta {
namespace {

constexpr float nan = std::numeric_limits<float>::quiet_NaN();
constexpr DeltaShape small = {
    .key_heads = 2, .value_heads = 4, .key_dim = 32, .value_dim = 16, .taps = 4};

/// Some of a text's tokens in a call, and the blocks that they come from and go to.
struct Chunk {
  const Text* text = nullptr;
  int first = 0;
  int count = 0;
  int read = -1;
  int write = 0;
};

class Delta : public OpsTest {
 protected:
  /// Full of NaN, with a gap after each block.
  TensorView blank_blocks(const Layer& layer, int count) {
    const std::int64_t floats = layer.shape.block_floats();
    return blank(DType::f32, {count, round_up(floats, 64) + 64}).slice(1, 0, floats);
  }

  std::vector<float> read_block(const TensorView& blocks, int index) {
    return read(blocks.select(0, index));
  }

  /// One call, with a row of NaN before each chunk and padding entries around them. Returns each
  /// chunk's output.
  std::vector<std::vector<float>> call(const Layer& layer, const TensorView& blocks,
                                       const std::vector<Chunk>& chunks, Ops* other = nullptr) {
    const Case scope(*this, concat(chunks.size(), " chunks, the first from ", chunks[0].first));
    const DeltaShape& shape = layer.shape;
    constexpr std::int32_t wild = 1 << 30;
    std::vector<float> qkvz;
    std::vector<float> ba;
    std::vector<std::int32_t> first_rows;
    std::vector<std::int32_t> counts;
    std::vector<std::int32_t> reads;
    std::vector<std::int32_t> writes;
    int rows = 0;
    for (const Chunk& chunk : chunks) {
      const auto append = [&](std::vector<float>& all, const std::vector<float>& own, int width) {
        all.insert(all.end(), width, nan);
        all.insert(all.end(), own.begin() + chunk.first * width,
                   own.begin() + (chunk.first + chunk.count) * width);
      };
      append(qkvz, chunk.text->qkvz, layer.qkvz_width());
      append(ba, chunk.text->ba, 2 * shape.value_heads);
      first_rows.insert(first_rows.end(), {rows + 1, wild});
      counts.insert(counts.end(), {chunk.count, 0});
      reads.insert(reads.end(), {chunk.read, wild});
      writes.insert(writes.end(), {chunk.write, wild});
      rows += 1 + chunk.count;
    }
    const DeltaRule args{
        .shape = shape,
        .qkvz = {activations(qkvz, rows, layer.qkvz_width())},
        .ba = {activations(ba, rows, 2 * shape.value_heads)},
        .convolution = tensor(layer.convolution, DType::f32, {shape.taps, shape.channels()}),
        .log_rates = floats(layer.log_rates),
        .step_bias = floats(layer.step_bias),
        .gains = floats(layer.gains),
        .norm_epsilon = epsilon,
        .requests = {indices(first_rows), indices(counts), indices(reads), indices(writes)},
        .blocks = blocks,
        .out = blank(activation_dtype(), {rows, shape.value_width()})};
    Ops& runner = other != nullptr ? *other : *ops;
    Scratch& scratch = scratch_for(runner.delta_need(shape, rows));
    runner.run_step([&] { runner.delta_rule(args, scratch); });

    std::vector<std::vector<float>> outputs;
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      EXPECT_EQ(read(args.out.slice(0, first_rows[2 * i] - 1, 1)),
                std::vector<float>(shape.value_width()));
      outputs.push_back(read(args.out.slice(0, first_rows[2 * i], chunks[i].count)));
    }
    return outputs;
  }

  /// A whole text, in block 0.
  std::vector<float> in_chunks(const Layer& layer, const Text& text, const TensorView& blocks,
                               int size) {
    std::vector<float> out;
    for (int first = 0; first < text.length; first += size) {
      const Chunk chunk{&text, first, std::min(size, text.length - first), first == 0 ? -1 : 0};
      const std::vector<float> part = call(layer, blocks, {chunk}).front();
      out.insert(out.end(), part.begin(), part.end());
    }
    return out;
  }

  void check(const Layer& layer, int tokens, int chunk) {
    const DeltaShape& shape = layer.shape;
    const Case scope(
        *this, concat(shape.key_heads, " x ", shape.key_dim, " to ", shape.value_heads, " x ",
                      shape.value_dim, ", ", shape.taps, " taps, ", tokens, " tokens by ", chunk));
    const Text text(layer, tokens, activation_dtype(), 0);
    const Model model(layer, text);
    const TensorView blocks = blank_blocks(layer, 1);
    EXPECT_TRUE(all_close(in_chunks(layer, text, blocks, chunk), model.out, 1e-4, 1e-4));
    EXPECT_TRUE(all_close(read_block(blocks, 0), model.block, 1e-5, 1e-5));
  }
};

TEST_P(Delta, MatchesTheModelInEveryShape) {
  // The published heads; heads that end inside a vector; the limits; and no convolution.
  for (const DeltaShape& shape :
       {DeltaShape{2, 6, 128, 128, 4}, DeltaShape{3, 3, 21, 75, 2},
        DeltaShape{1, 2, max_delta_head_dim, max_delta_head_dim, max_delta_taps},
        DeltaShape{1, 1, 8, 3, 1}}) {
    check(Layer(shape), 70, 33);
  }
}

TEST_P(Delta, TakesChunksThatAreShorterThanTheConvolution) {
  for (const int size : {1, 2, 3}) {
    check(Layer(small), size, size);
    check(Layer(small), 11, size);
  }
}

TEST_P(Delta, KeepsASlowStateExactOver32kTokens) { check(Layer(small), 32768, 4000); }

TEST_P(Delta, TheTestsInputsAreRememberedForThousandsOfTokens) {
  const Layer layer(small);
  const Text text(layer, 3000, activation_dtype(), 0);
  const TensorView blocks = blank_blocks(layer, 2);
  const auto outputs = call(layer, blocks, {{&text, 0, 3000, -1, 0}, {&text, 1000, 2000, -1, 1}});
  double most = 0;
  for (int j = 0; j < small.value_dim; ++j) {
    const auto last = [&](int i) { return outputs[i].end()[j - small.value_width()]; };
    most = std::max<double>(most, std::abs(last(0) - last(1)));
  }
  EXPECT_GT(most, 3e-3);
}

TEST_P(Delta, BitsDependOnNeitherChunksNorNeighboursNorThreads) {
  const Layer layer({2, 6, 40, 72, 4});
  std::vector<Text> texts;
  for (const int length : {90, 1, 37, 64, 5}) texts.emplace_back(layer, length, DType::f32, length);
  const auto count = static_cast<int>(texts.size());
  for (const int threads : {1, 3, 8}) {
    const auto cpu = cpu_ops_with(threads);
    std::minstd_rand dice(threads);
    // A request has two blocks, and moves to the other in some of its steps.
    const TensorView blocks = blank_blocks(layer, 2 * count);
    std::vector<Chunk> last(count, {.write = -1});
    std::vector<std::vector<float>> found(count);
    while (true) {
      std::vector<Chunk> chunks;
      for (int i = 0; i < count; ++i) {
        const int first = last[i].first + last[i].count;
        const int wish = 1 + static_cast<int>(dice() % 2 == 0 ? dice() % 3 : dice() % 30);
        if (first == texts[i].length) continue;
        last[i] = {&texts[i], first, std::min(wish, texts[i].length - first), last[i].write,
                   2 * i + static_cast<int>(dice() % 2)};
        chunks.push_back(last[i]);
      }
      if (chunks.empty()) break;
      std::ranges::shuffle(chunks, dice);
      const auto outputs = call(layer, blocks, chunks, cpu.get());
      for (std::size_t i = 0; i < chunks.size(); ++i) {
        std::vector<float>& own = found[chunks[i].text - texts.data()];
        own.insert(own.end(), outputs[i].begin(), outputs[i].end());
      }
    }
    for (int i = 0; i < count; ++i) {
      const TensorView alone = blank_blocks(layer, 1);
      EXPECT_EQ(found[i], in_chunks(layer, texts[i], alone, texts[i].length));
      EXPECT_EQ(read_block(blocks, last[i].write), read_block(alone, 0));
    }
  }
}

TEST_P(Delta, SeveralRequestsResumeFromOneBlockAndLeaveIt) {
  const Layer layer(small);
  const Text text(layer, 30, activation_dtype(), 0);
  const TensorView blocks = blank_blocks(layer, 4);
  call(layer, blocks, {{&text, 0, 20, -1, 1}});
  const std::vector<float> saved = read_block(blocks, 1);
  const auto outputs = call(layer, blocks, {{&text, 20, 1, 1, 0}, {&text, 20, 10, 1, 2}});
  const Model model(layer, text);
  for (const std::vector<float>& output : outputs) {
    const auto first = model.out.begin() + 20 * small.value_width();
    EXPECT_TRUE(all_close(output, {first, first + std::ssize(output)}, 1e-4, 1e-4));
  }
  EXPECT_EQ(read_block(blocks, 1), saved);
  const auto is_nan = [](float value) { return std::isnan(value); };
  EXPECT_TRUE(std::ranges::all_of(read_block(blocks, 3), is_nan));
  EXPECT_TRUE(std::ranges::all_of(download(blocks.as<float>() + small.block_floats(), 64), is_nan));
}

TEST_P(Delta, NaNReachesNeitherANeighbourNorABlocksNextOwner) {
  const Layer layer(small);
  const Text text(layer, 2, activation_dtype(), 0);
  Text spoilt(layer, 5, activation_dtype(), 1);
  std::ranges::fill(spoilt.qkvz, nan);
  const TensorView blocks = blank_blocks(layer, 2);
  const Model model(layer, text);
  const auto beside = call(layer, blocks, {{&spoilt, 0, 5, -1, 0}, {&text, 0, 2, -1, 1}});
  EXPECT_TRUE(std::isnan(read_block(blocks, 0).front()));
  EXPECT_TRUE(all_close(beside[1], model.out, 1e-4, 1e-4));
  EXPECT_TRUE(all_close(in_chunks(layer, text, blocks, 1), model.out, 1e-4, 1e-4));
}

TEST_P(Delta, ReachesBlocksPast2To32BytesAnd2To31Floats) {
  const Layer layer(small);
  const Text text(layer, 9, activation_dtype(), 0);
  // Only the pages that are touched take memory.
  constexpr int far = 2100;
  const device::Tensor pool(driver(), DType::f32, {far + 1, 1 << 20});
  const TensorView blocks = pool.slice(1, 0, small.block_floats());
  call(layer, blocks, {{&text, 0, 4, -1, far}});
  call(layer, blocks, {{&text, 4, 2, far, far / 2}});
  call(layer, blocks, {{&text, 6, 3, far / 2, far}});
  EXPECT_TRUE(
      all_close(download(pool.as<float>() + (std::int64_t{far} << 20), small.block_floats()),
                Model(layer, text).block, 1e-5, 1e-5));
}

OCTAVO_TEST_ON(Delta, "cpu");

}  // namespace
}  // namespace octavo::ops::testing::delta
