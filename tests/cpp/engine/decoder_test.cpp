#include "model/decoder.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <numeric>

#include "engine/tiny_model.h"

namespace octavo::engine {
namespace {

using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;

constexpr int page_size = 16;
constexpr int num_pages = 4;

bool always() { return true; }

struct Batch {
  Tokens query_offsets;
  Tokens kv_lengths;
  Tokens pages;  ///< as many for each request
};

/// One shard of a model, with a small cache, fed by hand.
class Rig {
 public:
  Rig(const model::ModelSpec& spec, const model::Checkpoint* checkpoint, Device device,
      device::Communicator& communicator, DType cache_dtype = DType::f16)
      : vocab_size_(spec.vocab_size),
        driver_(device::open(device)),
        stream_(driver_->make_stream()),
        ops_(ops::make_ops(device, spec.dtype, *stream_)),
        rank_{*driver_, *stream_, *ops_, communicator},
        decoder_(spec, model::load_weights(spec, rank_, checkpoint, always), rank_,
                 {.tokens = 64, .positions = 64, .logit_rows = 64}),
        needs_(model::cache_needs(spec, rank_.shard())),
        formats_(TinyModel::num_layers, {cache_dtype}),
        // The length of 1 puts all layers in one group, whatever their windows.
        cache_(needs_, {needs_, formats_, page_size, /*max_length=*/1},
               {.formats = formats_, .num_frames = num_pages, .max_requests = 4, .max_tokens = 64},
               *driver_) {
    for (int layer = 0; layer < TinyModel::num_layers; ++layer) {
      driver_->fill(cache_.layer(layer).k.data, 0x11, cache_.bytes() / TinyModel::num_layers,
                    *stream_);
    }
  }

  /// The logits of `rows`, or of all the batch's tokens. Inputs past those are padding.
  std::vector<float> step(const Batch& batch, const Tokens& tokens, const Tokens& positions,
                          const std::vector<std::int64_t>& slots, Tokens rows = {}) {
    if (rows.empty()) {
      rows.resize(batch.query_offsets.back());
      std::iota(rows.begin(), rows.end(), 0);
    }
    const std::array on_device = {upload(tokens), upload(positions), upload(slots), upload(rows)};
    const device::Tensor logits(*driver_, DType::f32, {std::ssize(rows), vocab_size_});
    const std::array requests = {upload(batch.query_offsets), upload(batch.kv_lengths),
                                 upload(batch.pages)};
    const std::int64_t columns = std::ssize(batch.pages) / std::ssize(batch.kv_lengths);
    decoder_.forward(
        {.tokens = on_device[0],
         .positions = on_device[1],
         .slots = on_device[2].split_last(std::ssize(slots)),
         .batch = {.query_offsets = requests[0],
                   .kv_lengths = requests[1],
                   .tables = requests[2].split_last(std::ssize(batch.pages)).split_last(columns)}},
        cache_, always);
    decoder_.finish(on_device[3]);
    decoder_.project(decoder_.states().slice(0, 0, std::ssize(rows)), logits);
    return download<float>(logits.data, logits.elements());
  }

  /// The logits of `rows`, or of every position, of one prompt.
  std::vector<float> prefill(const Tokens& prompt, const Tokens& rows = {}) {
    const auto length = static_cast<int>(prompt.size());
    Tokens positions(length);
    std::iota(positions.begin(), positions.end(), 0);
    return step({Tokens{0, length}, Tokens{length}, Tokens{0, 1, 2, 3}}, prompt, positions,
                {positions.begin(), positions.end()}, rows);
  }

  model::Counters::Pair experts_reached() const {
    return decoder_.experts_reached().read().front();
  }

  std::vector<std::uint8_t> pages_of(int layer) {
    const TensorView& k = cache_.layer(layer).k;
    return download<std::uint8_t>(k.data, 2 * k.elements() * size_of(k.dtype));
  }

 private:
  template <class T>
  device::Tensor upload(const std::vector<T>& values) {
    device::Tensor tensor(*driver_, sizeof(T) == 8 ? DType::i64 : DType::i32, {std::ssize(values)});
    driver_->copy(tensor.data, values.data(), tensor.bytes(), *stream_);
    return tensor;
  }

  template <class T>
  std::vector<T> download(const void* source, std::size_t count) {
    std::vector<T> values(count);
    driver_->copy(values.data(), source, count * sizeof(T), *stream_);
    driver_->synchronize(*stream_);
    return values;
  }

  int vocab_size_;
  std::shared_ptr<const device::Driver> driver_;
  std::shared_ptr<const Stream> stream_;
  std::unique_ptr<ops::Ops> ops_;
  model::Rank rank_;
  model::Decoder decoder_;
  std::vector<model::CacheNeed> needs_;
  std::vector<model::CacheFormat> formats_;
  model::Cache cache_;
};

class DecoderOn : public OnDevice {
 protected:
  device::SoleRank sole;
  const Tokens prompt = random_tokens(40, 0);
};

TEST_P(DecoderOn, APaddingRowOfNaNLeavesThePoolAndItsNeighboursUnchanged) {
  constexpr int poison = 99;
  tiny.values("embedding")[poison * tiny.spec.hidden_size] = NAN;
  const Tokens offsets = {0, 1, 2, 3};
  const Tokens lengths = {1, 1, 1};
  const Tokens pages = {1, 2, 3};
  const Batch batch{offsets, lengths, pages};
  Rig plain(tiny.spec, &tiny.checkpoint, device, sole, DType::e4m3);
  Rig padded(tiny.spec, &tiny.checkpoint, device, sole, DType::e4m3);
  // Both have four rows, so that a GPU picks the same kernels for them.
  EXPECT_EQ(padded.step(batch, {5, 6, 7, poison}, {0, 0, 0, 0}, {16, 32, 48, -1}),
            plain.step(batch, {5, 6, 7, 8}, {0, 0, 0, 0}, {16, 32, 48, -1}));
  for (int layer = 0; layer < TinyModel::num_layers; ++layer) {
    const std::vector<std::uint8_t> bytes = padded.pages_of(layer);
    EXPECT_EQ(bytes, plain.pages_of(layer));
    const auto untouched = static_cast<std::size_t>(std::ranges::count(bytes, 0x11));
    EXPECT_GE(untouched, bytes.size() / 64 * 61) << "3 of the 64 slots are written";
    EXPECT_LT(untouched, bytes.size());
    EXPECT_THAT(std::span(bytes).first(bytes.size() / num_pages), testing::Each(0x11));
  }
}

TEST_P(DecoderOn, PaddingReachesNoExpert) {
  tiny.add_experts();
  Rig rig(tiny.spec, &tiny.checkpoint, device, sole);
  const Tokens offsets = {0, 1};
  const Tokens one = {1};
  rig.step({offsets, one, one}, {5, 6, 7, 8}, {0, 0, 0, 0}, {16, -1, -1, -1}, {0, -1, -1, -1});
  EXPECT_THAT(rig.experts_reached(), testing::ElementsAre(4, 2)) << "2 experts in each of 2 layers";
}

TEST_P(DecoderOn, RowsFinishedAloneHaveTheLogitsThatTheyHaveAmongAll) {
  tiny.spec.dtype = DType::f16;
  Rig rig(tiny.spec, &tiny.checkpoint, device, sole);
  const std::vector<float> all = rig.prefill(prompt);
  const Tokens rows = {39, 2, 0, 17, 0};  // out of order and repeated
  std::vector<float> expected;
  for (const std::int64_t row : rows) {
    const auto first = all.begin() + row * TinyModel::vocab_size;
    expected.insert(expected.end(), first, first + TinyModel::vocab_size);
  }
  EXPECT_THAT(rig.prefill(prompt, rows),
              Pointwise(FloatNear(device.is_cuda() ? 0.01F : 0), expected));
}

TEST_P(DecoderOn, TiedEmbeddingsServeAsTheOutputHead) {
  tiny.checkpoint["head"] = tiny.checkpoint["embedding"];
  const std::vector<float> untied = Rig(tiny.spec, &tiny.checkpoint, device, sole).prefill(prompt);
  tiny.checkpoint.erase("head");
  tiny.spec.head.table.reset();
  EXPECT_EQ(Rig(tiny.spec, &tiny.checkpoint, device, sole).prefill(prompt), untied);
}

TEST_P(DecoderOn, AWindowHidesExactlyTheOlderTokens) {
  tiny.set_windows({3, 5, 1});  // together they reach 2 + 4 + 0 positions back
  Rig rig(tiny.spec, &tiny.checkpoint, device, sole);
  const auto last_logits = [&](int changed_position) {
    Tokens changed = prompt;
    ++changed[changed_position];
    const std::vector<float> logits = rig.prefill(changed);
    return std::vector(logits.end() - TinyModel::vocab_size, logits.end());
  };
  EXPECT_EQ(last_logits(39 - 7), last_logits(0));
  EXPECT_NE(last_logits(39 - 6), last_logits(0));
}

TEST_P(DecoderOn, DummyWeightsGiveFiniteLogitsOfARealisticSize) {
  const std::vector<float> logits = Rig(tiny.spec, nullptr, device, sole).prefill(prompt);
  const double squares = std::inner_product(logits.begin(), logits.end(), logits.begin(), 0.0);
  EXPECT_NEAR(std::sqrt(squares / logits.size()), 0.02 * std::sqrt(tiny.spec.hidden_size), 0.03);
}

TEST_P(DecoderOn, LogitsAgreeWithTheCpusInBothWeightTypes) {
  for (const auto& [dtype, tolerance] : {std::pair(DType::f16, 0.02F), {DType::bf16, 0.15F}}) {
    tiny.spec.dtype = dtype;
    EXPECT_THAT(Rig(tiny.spec, &tiny.checkpoint, device, sole, dtype).prefill(prompt),
                Pointwise(FloatNear(tolerance),
                          Rig(tiny.spec, &tiny.checkpoint, Device::cpu(), sole).prefill(prompt)));
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, DecoderOn, each_device(), device_label);

TEST(Decoder, RanksThatDoNotDivideTheModelAreRefused) {
  EXPECT_THAT([] { model::validate_ranks(TinyModel().spec, 3); },
              ThrowsMessage<InvalidArgument>(HasSubstr(
                  "4 heads, 2 KV heads and 96 MLP channels equally; use one of 1, 2, 4")));
}

}  // namespace
}  // namespace octavo::engine
