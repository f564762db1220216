// Linked into every test program. With OCTAVO_REQUIRE_GPU=1, a missing GPU fails it, where it would
// otherwise skip the GPU's tests and pass.

#include <gtest/gtest.h>

#include <cstdlib>
#include <string_view>

#include "device/driver.h"

namespace {

class GpuRequirement final : public testing::Environment {
  void SetUp() override {
    const char* value = std::getenv("OCTAVO_REQUIRE_GPU");
    if (value == nullptr || std::string_view(value) != "1") return;
    EXPECT_GT(octavo::device::cuda_device_count(), 0) << "OCTAVO_REQUIRE_GPU is 1";
  }
};

const testing::Environment* const requirement =
    testing::AddGlobalTestEnvironment(new GpuRequirement);

}  // namespace
