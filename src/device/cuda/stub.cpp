// Linked in place of the CUDA driver when the build has no nvcc.

#include "device/cuda/stub.h"

#include "device/driver.h"
#include "device/group.h"
#include "device/packer.h"

namespace octavo::device {

bool built_with_cuda() { return false; }

int cuda_device_count() { return 0; }

std::shared_ptr<const Driver> open_cuda(int /*index*/) { fail_without_cuda(); }

std::unique_ptr<Group> make_nccl_group(int /*size*/, bool /*is_ordered*/) { fail_without_cuda(); }

std::unique_ptr<Group> make_one_gpu_group(int /*index*/, int /*size*/) { fail_without_cuda(); }

std::unique_ptr<Packer> make_cuda_packer(int /*index*/, const std::vector<Plane>& /*planes*/) {
  fail_without_cuda();
}

}  // namespace octavo::device
