// The gated delta rule: its values, its blocks, and bits that depend on a request alone.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <deque>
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
  int drafts = 0;
  int accepted = 0;
};

/// What a GPU's GEMM may leave for the delta rule to finish.
enum class Form : std::uint8_t { settled, scaled, split };

class Delta : public OpsTest {
 protected:
  /// A GPU takes a chunk of more than 16 tokens through tensor cores, with about ten roundings to
  /// 16 bits on the way: of q, k, v, the state, two triangles, three intermediate results and the
  /// output. Each has a deviation of 0.4 times its largest error, so that of their sum is 1.3 times
  /// it. Six deviations are allowed, of the size of the terms, besides float32's `error`.
  ::testing::AssertionResult is_close(const std::vector<float>& actual, const double* expected,
                                      const double* terms, double error) const {
    const double rounding = on_cpu() ? 0 : 8 * rounding_error(activation_dtype());
    for (std::size_t i = 0; i < actual.size(); ++i) {
      const double allowed = error * (1 + std::abs(expected[i])) + rounding * terms[i];
      if (!(std::abs(actual[i] - expected[i]) <= allowed)) {
        return ::testing::AssertionFailure() << "element " << i << " is " << actual[i] << ", not "
                                             << expected[i] << " within " << allowed;
      }
    }
    return ::testing::AssertionSuccess();
  }

  /// `out` has the rows from element `first` on.
  void expect_out(const std::vector<float>& out, const Model& model, int first = 0) const {
    ASSERT_LE(first + out.size(), model.out.size());
    EXPECT_TRUE(is_close(out, &model.out[first], &model.out_terms[first], 1e-4));
  }

  void expect_block(const std::vector<float>& block, const Model& model) const {
    ASSERT_EQ(block.size(), model.block.size());
    EXPECT_TRUE(is_close(block, model.block.data(), model.block_terms.data(), 1e-5));
  }

  /// `values` exactly, in the fixture's `form`.
  Result result_of(std::vector<float> values, int rows, int width) {
    if (form == Form::split) {
      std::vector<float> partials;
      for (const float share : {0.5F, 0.75F, -0.25F}) {
        for (const float value : values) partials.push_back(share * value);
      }
      return {.elements = blank(activation_dtype(), {rows, width}),
              .partials = upload(partials),
              .splits = 3};
    }
    if (form == Form::settled) return {activations(values, rows, width)};
    std::vector<float> scales(std::max(rows, width));
    for (int i = 0; i < std::ssize(scales); ++i) scales[i] = std::ldexp(1.0F, -(i % 3));
    for (int i = 0; i < rows * width; ++i) values[i] /= scales[i / width] * scales[i % width];
    return {.elements = activations(values, rows, width),
            .row_scales = upload(scales),
            .column_scales = upload(scales)};
  }

  /// Full of NaN, with a gap after each block.
  TensorView blank_blocks(const Layer& layer, int count) {
    const std::int64_t floats = layer.shape.block_floats();
    return blank(DType::f32, {count, round_up(floats, 64) + 64}).slice(1, 0, floats);
  }

  /// The state, with its journal's updates applied, and the tail.
  std::vector<float> read_block(const DeltaShape& shape, const TensorView& blocks, int index) {
    std::vector<float> block = read(blocks.select(0, index));
    const int floats = shape.key_dim * shape.value_dim;
    for (int head = 0; head < shape.value_heads && !on_cpu(); ++head) {
      const DeltaJournal journal(shape, head, block.data());
      for (int update = 0; static_cast<float>(update) < journal.size(); ++update) {
        for (int i = 0; i < floats; ++i) {
          float& number = block[head * floats + i];
          number =
              std::fma(journal.key(update)[i / shape.value_dim],
                       journal.change(update)[i % shape.value_dim], number * journal.decay(update));
        }
      }
    }
    block.resize(shape.tail_end());
    return block;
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
    std::vector<std::int32_t> drafts;
    std::vector<std::int32_t> accepted;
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
      drafts.insert(drafts.end(), {chunk.drafts, wild});
      accepted.insert(accepted.end(), {chunk.accepted, wild});
      rows += 1 + chunk.count;
    }
    const DeltaRule args{
        .shape = shape,
        .qkvz = result_of(qkvz, rows, layer.qkvz_width()),
        .ba = result_of(ba, rows, 2 * shape.value_heads),
        .convolution = tensor(layer.convolution, DType::f32, {shape.taps, shape.channels()}),
        .log_rates = floats(layer.log_rates),
        .step_bias = floats(layer.step_bias),
        .gains = floats(layer.gains),
        .norm_epsilon = epsilon,
        .requests = {indices(first_rows), indices(counts), indices(reads), indices(writes),
                     indices(drafts), indices(accepted)},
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
    expect_out(in_chunks(layer, text, blocks, chunk), model);
    expect_block(read_block(layer.shape, blocks, 0), model);
  }

  /// Requests of these lengths take two steps together: three tokens, and then the rest. Every
  /// other one moves to a new block. Returns the second step's outputs.
  std::vector<std::vector<float>> check_mix(const Layer& layer, const std::vector<int>& counts) {
    constexpr int start = 3;
    const auto requests = static_cast<int>(counts.size());
    const TensorView blocks = blank_blocks(layer, 2 * requests);
    std::deque<Text> texts;
    std::vector<Chunk> starts;
    std::vector<Chunk> rests;
    for (int i = 0; i < requests; ++i) {
      const Text* text = &texts.emplace_back(layer, start + counts[i], activation_dtype(), i);
      starts.push_back({text, 0, start, -1, 2 * i});
      rests.push_back({text, start, counts[i], 2 * i, 2 * i + i % 2});
    }
    call(layer, blocks, starts);
    auto outputs = call(layer, blocks, rests);
    for (int i = 0; i < requests; ++i) {
      SCOPED_TRACE(concat("request ", i, " of ", counts[i], " tokens"));
      const Model model(layer, texts[i]);
      expect_out(outputs[i], model, start * layer.shape.value_width());
      expect_block(read_block(layer.shape, blocks, rests[i].write), model);
    }
    return outputs;
  }

  /// Decodes a text with random numbers of drafts, of which the rejected ones are another text's
  /// tokens. Some steps move to the other block. It must give the bits of plain decodes.
  void check_drafts(DeltaShape shape) {
    constexpr int length = 70;
    shape.drafts = max_drafts;
    const Layer layer(shape);
    const Text text(layer, length, activation_dtype(), 0);
    const Text wrong(layer, length, activation_dtype(), 1);
    const std::vector<float> expected = in_chunks(layer, text, blank_blocks(layer, 1), 1);
    const TensorView blocks = blank_blocks(layer, 2);
    std::mt19937 random(shape.key_dim);
    std::vector<float> out;
    for (Chunk chunk{.write = -1}; chunk.first < length;) {
      const int most = std::min(random() % 3 == 0 ? max_drafts : 2, length - chunk.first - 1);
      chunk.drafts = static_cast<int>(random() % (most + 1));
      const auto right = static_cast<int>(random() % (chunk.drafts + 1));
      Text mixed = wrong;
      std::copy_n(text.qkvz.begin(), (chunk.first + 1 + right) * layer.qkvz_width(),
                  mixed.qkvz.begin());
      std::copy_n(text.ba.begin(), (chunk.first + 1 + right) * 2 * shape.value_heads,
                  mixed.ba.begin());
      chunk.text = &mixed;
      chunk.count = 1 + chunk.drafts;
      chunk.read = chunk.write;
      if (chunk.read < 0 || random() % 4 == 0) chunk.write = chunk.read == 0 ? 1 : 0;
      const std::vector<float> rows = call(layer, blocks, {chunk}).front();
      out.insert(out.end(), rows.begin(), rows.begin() + (1 + right) * shape.value_width());
      chunk.first += 1 + right;
      chunk.accepted = right;
    }
    expect_out(out, Model(layer, text));
    EXPECT_TRUE(out == expected);
  }

  Form form = Form::settled;
};

using DeltaOnCpu = Delta;
using DeltaOnGpu = Delta;

TEST_P(Delta, RejectedDraftsLeaveNoTrace) {
  check_drafts(small);
  check_drafts({1, 3, 128, 128, 4});
  check_drafts({2, 2, 24, 8, 2});
  check_drafts({1, 1, 8, 8, 1});
}

TEST_P(Delta, MatchesTheModelInEveryShape) {
  // The published heads; heads that end inside a vector; no convolution; and the CPU's limits.
  for (const DeltaShape& shape :
       cases<DeltaShape>({{2, 6, 128, 128, 4}, {3, 3, 24, 72, 2}, {1, 5, 16, 8, 1}},
                         {{3, 3, 21, 75, 2},
                          {1, 1, 8, 3, 1},
                          {1, 2, max_delta_head_dim, max_delta_head_dim, max_delta_taps}})) {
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

TEST_P(DeltaOnCpu, BitsDependOnNeitherChunksNorNeighboursNorThreads) {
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
      EXPECT_EQ(read_block(layer.shape, blocks, last[i].write), read_block(layer.shape, alone, 0));
    }
  }
}

TEST_P(Delta, SeveralRequestsResumeFromOneBlockAndLeaveIt) {
  const Layer layer(small);
  const Text text(layer, 50, activation_dtype(), 0);
  const TensorView blocks = blank_blocks(layer, 5);
  call(layer, blocks, {{&text, 0, 20, -1, 1}});
  const std::vector<float> saved = read_block(layer.shape, blocks, 1);
  const auto outputs =
      call(layer, blocks, {{&text, 20, 1, 1, 0}, {&text, 20, 10, 1, 2}, {&text, 20, 30, 1, 4}});
  const Model model(layer, text);
  for (const std::vector<float>& output : outputs)
    expect_out(output, model, 20 * small.value_width());
  EXPECT_EQ(read_block(layer.shape, blocks, 1), saved);
  const auto is_nan = [](float value) { return std::isnan(value); };
  EXPECT_TRUE(std::ranges::all_of(read_block(layer.shape, blocks, 3), is_nan));
  EXPECT_TRUE(std::ranges::all_of(download(blocks.as<float>() + small.block_floats(), 64), is_nan));
}

TEST_P(Delta, ChunksOfAnySizeResumeAfterAnyNumberOfDecodes) {
  const Layer layer(small);
  for (int decodes = 1; decodes <= max_delta_updates + 2; ++decodes) {
    for (const int last : {3, 20}) {
      const Text text(layer, decodes + last, activation_dtype(), decodes);
      const Model model(layer, text);
      const TensorView blocks = blank_blocks(layer, 2);
      for (int i = 0; i < decodes; ++i) call(layer, blocks, {{&text, i, 1, i == 0 ? -1 : 0, 0}});
      for (const int write : {1, 0}) {
        expect_out(call(layer, blocks, {{&text, decodes, last, 0, write}}).front(), model,
                   decodes * small.value_width());
        expect_block(read_block(small, blocks, write), model);
      }
    }
  }
}

TEST_P(DeltaOnGpu, DecodesGiveTheSameBitsWheneverTheStateIsWritten) {
  const Layer layer(small);
  const Text text(layer, 3 * max_delta_updates, activation_dtype(), 0);
  const TensorView blocks = blank_blocks(layer, 2);
  std::vector<float> moving;
  for (int i = 0; i < text.length; ++i) {
    const auto row = call(layer, blocks, {{&text, i, 1, i == 0 ? -1 : 1 - i % 2, i % 2}}).front();
    moving.insert(moving.end(), row.begin(), row.end());
  }
  const TensorView block = blank_blocks(layer, 1);
  EXPECT_EQ(in_chunks(layer, text, block, 1), moving);
  EXPECT_EQ(read_block(small, block, 0), read_block(small, blocks, (text.length - 1) % 2));
}

TEST_P(Delta, NaNReachesNeitherANeighbourNorABlocksNextOwner) {
  const Layer layer(small);
  const Text text(layer, 2, activation_dtype(), 0);
  Text spoilt(layer, 20, activation_dtype(), 1);
  std::ranges::fill(spoilt.qkvz, nan);
  const TensorView blocks = blank_blocks(layer, 2);
  const Model model(layer, text);
  const auto beside = call(layer, blocks, {{&spoilt, 0, 5, -1, 0}, {&text, 0, 2, -1, 1}});
  EXPECT_TRUE(std::isnan(read_block(layer.shape, blocks, 0).front()));
  expect_out(beside[1], model);
  expect_out(in_chunks(layer, text, blocks, 1), model);

  const Text longer(layer, 20, activation_dtype(), 2);
  expect_out(call(layer, blocks, {{&spoilt, 0, 20, -1, 0}, {&longer, 0, 20, -1, 1}})[1],
             Model(layer, longer));
  expect_out(in_chunks(layer, longer, blocks, 20), Model(layer, longer));
}

TEST_P(Delta, ReachesBlocksPast2To32BytesAnd2To31Floats) {
  const Layer layer(small);
  const Text text(layer, 29, activation_dtype(), 0);
  // Only the pages that are touched take memory.
  constexpr int far = 2100;
  const device::Tensor pool(driver(), DType::f32, {far + 1, 1 << 20});
  const TensorView blocks = pool.slice(1, 0, small.block_floats());
  call(layer, blocks, {{&text, 0, 4, -1, far}});
  call(layer, blocks, {{&text, 4, 2, far, far / 2}});
  call(layer, blocks, {{&text, 6, 3, far / 2, far}});
  call(layer, blocks, {{&text, 9, 20, far, far}});
  expect_block(read_block(small, blocks, far), Model(layer, text));
}

TEST_P(Delta, TakesAnyMixOfChunksAndDecodesAndRepeatsItsBits) {
  // Either side of a GPU's limit for short chunks and of its tiles, and more long chunks than it
  // takes abreast.
  std::vector<int> counts = {1, 16, 17, 1, 31, 32, 33, 2, 64, 65, 200, 1};
  for (int i = 0; i < 14; ++i) counts.insert(counts.end(), {18 + i, 1});
  const Layer layer(small);
  EXPECT_EQ(check_mix(layer, counts), check_mix(layer, counts));
}

TEST_P(DeltaOnGpu, DecodesInPlaceInMoreBlocksThanRunAtOnce) {
  check_mix(Layer({16, 48, 128, 128, 4}), std::vector<int>(12, 1));
}

TEST_P(DeltaOnGpu, DecodesKeepTheStateInFloat32) {
  const Layer layer(small);
  const Text text(layer, 300, activation_dtype(), 0);
  const Model model(layer, text);
  const TensorView blocks = blank_blocks(layer, 1);
  EXPECT_TRUE(all_close(in_chunks(layer, text, blocks, 1), model.out,
                        rounding_error(activation_dtype()) + 1e-4, 1e-4));
  EXPECT_TRUE(all_close(read_block(layer.shape, blocks, 0), model.block, 1e-5, 1e-5));
}

TEST_P(DeltaOnGpu, TheSlowestHeadsErrorDoesNotGrowOver32kTokens) {
  const Layer layer(small);
  const Text text(layer, 32768, activation_dtype(), 0);
  const Model model(layer, text);
  const std::vector<float> out = in_chunks(layer, text, blank_blocks(layer, 1), 8192);
  constexpr int span = 4096;
  const auto error_from = [&](int first) {
    double errors = 0;
    double squares = 0;
    for (int token = first; token < first + span; ++token) {
      for (int j = 0; j < small.value_dim; ++j) {
        const int i = token * small.value_width() + j;
        errors += std::pow(out[i] - model.out[i], 2);
        squares += std::pow(model.out[i], 2);
      }
    }
    return std::sqrt(errors / squares);
  };
  const double last = error_from(text.length - span);
  EXPECT_LT(last, 1.3 * rounding_error(activation_dtype()));  // see `is_close`
  EXPECT_LT(last, 1.25 * error_from(span));
}

TEST_P(DeltaOnGpu, Sanitize) {
  for (const Form each : {Form::settled, Form::scaled, Form::split}) {
    form = each;
    check_mix(Layer({1, 2, 128, 128, 4}), {1, 70, 3});
    check_mix(Layer({2, 2, 24, 8, 3}), {17, 1});
  }
  check(Layer({2, 2, 24, 8, 3}), 12, 2);
  check_drafts({1, 2, 24, 8, 3});
}

TEST_P(DeltaOnGpu, RefusesOtherHeadsByName) {
  const Layer layer({1, 1, 136, 8, 4});
  const Text text(layer, 1, activation_dtype(), 0);
  EXPECT_THAT([&] { in_chunks(layer, text, blank_blocks(layer, 1), 1); },
              ::testing::ThrowsMessage<InvalidArgument>(::testing::HasSubstr("key_dim is 136")));
}

OCTAVO_TEST_ON(Delta, "cpu", "cuda");
OCTAVO_TEST_ON(DeltaOnCpu, "cpu");
OCTAVO_TEST_ON(DeltaOnGpu, "cuda");

}  // namespace
}  // namespace octavo::ops::testing::delta
