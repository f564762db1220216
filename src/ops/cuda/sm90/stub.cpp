#include "ops/cuda/hopper_gemms.h"

namespace octavo::ops::cuda {

bool HopperGemms::are_built() { return false; }

std::unique_ptr<HopperGemms> HopperGemms::make(Device /*device*/, const Queue& /*queue*/) {
  return nullptr;
}

}  // namespace octavo::ops::cuda
