#include "engine/memory_budget.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace octavo::engine {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::size_t gib = std::size_t{1} << 30;

/// Llama-3.1-8B's cache, whose 16-bit pages take 2 MiB each.
struct Sizing {
  Device device = Device::cuda();
  device::MemoryInfo memory = {.free = 79 * gib, .total = 80 * gib};
  DType dtype = DType::bf16;
  double utilization = 0.5;
  std::optional<int> override = {};

  MemoryBudget budget() const {
    return {{.device = device,
             .cache_formats = std::vector<model::CacheFormat>(32, {dtype}),
             .max_model_len = 131072,
             .num_pages = override,
             .gpu_memory_utilization = utilization},
            memory};
  }

  int pages(std::size_t used) const {
    const model::CacheNeed need = model::KvNeed{.kv_heads = {0, 8}, .head_dim = 128};
    return budget().count_frames(std::vector(32, need), used);
  }
};

TEST(MemoryBudget, AGpuGivesItsShareOfTheTotalButKeepsAMargin) {
  EXPECT_EQ(Sizing{}.pages(16 * gib), 24 * 512);
  EXPECT_EQ(Sizing{.utilization = 1}.pages(16 * gib), 61.5 * 512);
}

TEST(MemoryBudget, TheHostGivesItsShareOfWhatIsAvailable) {
  const Sizing sizing{.device = Device::cpu(), .memory = {.free = 80 * gib, .total = 500 * gib}};
  EXPECT_EQ(sizing.pages(16 * gib), 24 * 512);
}

TEST(MemoryBudget, Fp8HoldsExactlyTwiceTheTokens) {
  for (std::size_t used = 16 * gib; used < 17 * gib; used += 77'777'777) {
    EXPECT_EQ(Sizing{.dtype = DType::e4m3}.pages(used), 2 * Sizing{}.pages(used));
    EXPECT_EQ(Sizing{.dtype = DType::e5m2}.pages(used), 2 * Sizing{}.pages(used));
  }
}

TEST(MemoryBudget, TooLittleMemoryNamesTheWayOut) {
  EXPECT_THAT([] { Sizing{}.budget().check_weights(140 * gib); },
              ThrowsMessage<OutOfMemory>(HasSubstr("free some memory or use a smaller model")));
  EXPECT_THAT([] { Sizing{}.budget().check_weights(60 * gib); },
              ThrowsMessage<OutOfMemory>(HasSubstr("gpu_memory_utilization 0.5 allows 40.0 GiB")));
  for (const std::size_t used : {30 * gib, 50 * gib}) {
    EXPECT_THAT([&] { Sizing{}.pages(used); },
                ThrowsMessage<OutOfMemory>(HasSubstr("lower max_model_len")));
  }
  EXPECT_THAT([] { Sizing{.override = 1 << 30}.pages(gib); },
              ThrowsMessage<OutOfMemory>(HasSubstr("lower num_gpu_blocks_override")));
}

TEST(MemoryBudget, AnOverrideMayBeSmallerThanOneFullRequest) {
  EXPECT_EQ(Sizing{.override = 4}.pages(50 * gib), 4);
}

TEST(MemoryBudget, OnlyAPoolSizedFromTheHostsMemoryLimitsItsSparePages) {
  const auto spare = [](const EngineConfig& config, int state_parts = 0) {
    return pool_size(config, 10 * 512, 10 * gib, state_parts).spare;
  };
  EXPECT_EQ(spare({.device = Device::cpu()}), 128);
  EXPECT_EQ(spare({.device = Device::cpu()}, 100), 128 + 16 * 100) << "and saved states";
  EXPECT_GE(spare({.device = Device::cpu(), .num_pages = 10 * 512}), 10 * 512);
  EXPECT_GE(spare({.device = Device::cuda()}), 10 * 512);
}

}  // namespace
}  // namespace octavo::engine
