// Linked in place of the CUDA kernels when the build has no nvcc.

#include "device/cuda/stub.h"
#include "ops/ops.h"

namespace octavo::ops {

std::unique_ptr<Ops> make_cuda_ops(int /*index*/, DType /*dtype*/, Stream /*stream*/) {
  device::fail_without_cuda();
}

}  // namespace octavo::ops
