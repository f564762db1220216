// Linked in place of the CUDA driver when the build has no nvcc.

#include "device/cuda/stub.h"

#include "device/driver.h"

namespace octavo::device {

bool built_with_cuda() { return false; }

int cuda_device_count() { return 0; }

std::shared_ptr<const Driver> open_cuda(int /*index*/) { fail_without_cuda(); }

}  // namespace octavo::device
