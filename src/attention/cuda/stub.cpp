// Linked in place of the CUDA kernels when the build has no nvcc.

#include "device/cuda/stub.h"
#include "attention/backend.h"

namespace octavo::attention::cuda {

std::unique_ptr<Backend> make_backend(const CacheSpec& /*spec*/, const Options& /*options*/) {
  device::fail_without_cuda();
}

void append(const KvCache& /*cache*/, const TensorView& /*k*/, const TensorView& /*v*/,
            const TensorView& /*slots*/, Stream /*stream*/) {
  device::fail_without_cuda();
}

void merge(const Merge& /*merge*/, Stream /*stream*/) { device::fail_without_cuda(); }

}  // namespace octavo::attention::cuda
