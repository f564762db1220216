#pragma once

#include "core/check.h"

namespace octavo::device {

/// What every CUDA entry point does in a build without nvcc.
[[noreturn]] inline void fail_without_cuda() {
  fail<DeviceError>("device: this Octavo was built without CUDA; use the CPU, or install it again ",
                    "with nvcc on the PATH");
}

}  // namespace octavo::device
