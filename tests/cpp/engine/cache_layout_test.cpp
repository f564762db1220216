#include "model/cache_layout.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "engine/answers.h"
#include "engine/shapes.h"
#include "model/cache.h"

namespace octavo::engine {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(CacheLayout, LayersThatKeepTheSameTokensHaveAPlaneEachAndNoPadding) {
  const Needs needs = {kv_need(2, 24), kv_need(4, 8, 4096), kv_need(1, 8)};
  const model::CacheLayout layout = lay_out(needs, 4096);
  ASSERT_EQ(layout.groups.paged.size(), 1U) << "a window that no request outgrows is none";
  EXPECT_EQ(layout.groups.paged[0].pages_per_frame, 1);
  EXPECT_THAT(layout.plane_bytes, testing::ElementsAre(64 * 48, 64 * 32, 64 * 8));
}

TEST(CacheLayout, PublishedShapesLoseLittleToPadding) {
  const auto gemma3 = [](int layers, int heads, int dim) {
    return alternate(layers, 6, kv_need(heads, dim, 1024), kv_need(heads, dim));
  };
  const Needs gpt_oss = alternate(24, 2, kv_need(8, 64, 128), kv_need(8, 64));
  for (const Needs& needs : {gemma4_26b(), qwen35_35b(), gpt_oss, gemma3(26, 1, 256),
                             gemma3(34, 4, 256), gemma3(62, 16, 128)}) {
    const model::CacheLayout layout = lay_out(needs);
    std::vector<double> filled(layout.groups.paged.size());
    double state = 0;
    for (std::size_t layer = 0; layer < needs.size(); ++layer) {
      if (const auto* need = std::get_if<model::KvNeed>(&needs[layer])) {
        const int group = layout.layers[layer].group;
        filled[group] +=
            32 * need->elements_per_token() * layout.groups.paged[group].pages_per_frame;
      } else {
        state += std::get<model::StateNeed>(needs[layer]).bytes;
      }
    }
    if (state > 0) filled.push_back(state / layout.groups.state_parts);
    EXPECT_GT(std::ranges::min(filled), 0.96 * layout.frame_bytes()) << needs.size() << " layers";
    EXPECT_LT(layout.frame_bytes(), 16U << 20);
  }
}

/// The groups and the state's parts take the frames in turn.
TEST(CacheLayout, NoTwoLayersOrFramesShareAByte) {
  const Needs windows = {kv_need(2, 32, 9), kv_need(1, 24), kv_need(2, 32, 9),
                         kv_need(4, 32, 9), kv_need(1, 8),  kv_need(2, 32, 9)};
  Needs all_kinds = windows;
  for (const std::size_t bytes : {9000, 30, 9000, 5000, 9000}) {
    all_kinds.emplace_back(model::StateNeed{bytes});
  }
  for (const Needs& needs : {windows, all_kinds}) {
    std::vector<model::CacheFormat> formats(needs.size(), {DType::bf16});
    formats[2].dtype = DType::e4m3;
    const model::CacheLayout layout(needs, formats, 16, 100);
    const auto paged = static_cast<int>(layout.groups.paged.size());
    const int parts = layout.groups.state_parts;
    const int tenants = paged + parts;
    const model::Cache cache(needs, layout, {.formats = formats, .num_frames = 3 * tenants},
                             *device::open_cpu());
    Tokens packed(2 + 2 * parts);
    const auto inputs = model::StateInputs::of(
        TensorView::dense(packed.data(), DType::i32, Device::cpu(), {std::ssize(packed), 1}));

    std::vector<std::span<std::uint8_t>> pieces;
    for (int layer = 0; layer < std::ssize(needs); ++layer) {
      const int group = layout.layers[layer].group;
      if (const auto* state = std::get_if<model::StateNeed>(&needs[layer])) {
        const model::LayerStates states = cache.states(layer, inputs);
        EXPECT_EQ(states.reads.data, &packed[2 + group]);
        EXPECT_EQ(states.writes.data, &packed[2 + parts + group]);
        for (int frame = paged + group; frame < 3 * tenants; frame += tenants) {
          pieces.emplace_back(states.blocks.select(0, frame).as<std::uint8_t>(), state->bytes);
          EXPECT_EQ(reinterpret_cast<std::uintptr_t>(pieces.back().data()) % 256, 0U);
        }
        continue;
      }
      const TensorView keys = cache.layer(layer).k;
      for (int page = 0; page < keys.shape[0]; ++page) {
        if (page / layout.groups.paged[group].pages_per_frame % tenants != group) continue;
        const TensorView own = keys.select(0, page);
        pieces.emplace_back(own.as<std::uint8_t>(), 2 * own.elements() * size_of(own.dtype));
      }
    }
    std::ranges::sort(pieces, {}, [](const auto& piece) { return piece.data(); });
    for (std::size_t i = 1; i < pieces.size(); ++i) {
      EXPECT_LE(pieces[i - 1].data() + pieces[i - 1].size(), pieces[i].data());
    }
    EXPECT_EQ(cache.bytes(), 3 * tenants * layout.frame_bytes());
  }
}

TEST(CacheLayout, RefusesWhatItCannotLayOut) {
  EXPECT_THAT([] { lay_out({model::StateNeed{8}}); },
              ThrowsMessage<InvalidArgument>(HasSubstr("at least one layer must have keys")));
  const Needs empty_state = {kv_need(1, 8), model::StateNeed{}};
  EXPECT_THAT([&] { lay_out(empty_state); },
              ThrowsMessage<InvalidArgument>(HasSubstr("layer 1 asks for a state of 0 bytes")));
}

}  // namespace
}  // namespace octavo::engine
