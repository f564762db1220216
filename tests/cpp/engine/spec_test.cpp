// What `validate` and `validate_device` refuse of the parts that only some families have.

#include <gmock/gmock.h>

#include "engine/tiny_model.h"
#include "octavo/error.h"

namespace octavo::engine {
namespace {

auto throws_naming(const char* words) {
  return testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(words));
}

void share_kv(TinyModel& tiny, int layer, int source) {
  tiny.attention(layer).kv_layer = source;
  tiny.attention(layer).k_norm = {};
}

TEST(Spec, ALayerSharesOnlyTheCacheOfAnEarlierOneOfItsShape) {
  TinyModel tiny;
  const auto validate = [&] { model::validate(tiny.spec); };
  share_kv(tiny, 1, 0);
  EXPECT_THAT(validate, throws_naming("layer 2 has a cache of its own"));
  for (const int source : {-1, 1, 2, 3}) {
    share_kv(tiny, 2, source);
    EXPECT_THAT(validate, throws_naming("layer 2 shares the keys and values"));
  }
  share_kv(tiny, 2, 0);
  EXPECT_NO_THROW(validate());
  tiny.attention(2).window = 5;
  EXPECT_THAT(validate, throws_naming("layer 2 shares the keys and values"));
}

TEST(Spec, AGpuNamesEachPartThatItLacks) {
  const auto expect_refusal = [](const char* words, const auto& add) {
    TinyModel tiny;
    const auto on_gpu = [&] { model::validate_device(tiny.spec, Device::cuda()); };
    EXPECT_NO_THROW(on_gpu());
    add(tiny);
    EXPECT_THAT(on_gpu, throws_naming(words));
    EXPECT_NO_THROW(model::validate_device(tiny.spec, Device::cpu()));
  };
  const auto delta_shape = [](TinyModel& tiny) -> ops::DeltaShape& {
    tiny.make_recurrent(2);
    return std::get<model::DeltaSpec>(tiny.spec.layers[2].mixer).shape;
  };
  expect_refusal("key_dim is 256", [&](auto& tiny) { delta_shape(tiny).key_dim = 256; });
  expect_refusal("value_dim is 12", [&](auto& tiny) { delta_shape(tiny).value_dim = 12; });
  expect_refusal("has 5 taps", [&](auto& tiny) { delta_shape(tiny).taps = 5; });
}

}  // namespace
}  // namespace octavo::engine
