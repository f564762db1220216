// Linked in place of the CUDA kernels when the build has no nvcc.

#include "device/cuda/stub.h"

#include "ops/comparison.h"
#include "ops/ops.h"

namespace octavo::ops {

std::unique_ptr<Ops> make_cuda_ops(int /*index*/, DType /*dtype*/, Stream /*stream*/,
                                   bool /*batch_invariant*/) {
  device::fail_without_cuda();
}

std::unique_ptr<MatrixMaker> make_cuda_matrix_maker(int /*index*/, DType /*dtype*/) {
  device::fail_without_cuda();
}

void compare_on_cuda(const TensorView& /*reference*/, const TensorView& /*logits*/,
                     const TensorView& /*targets*/, Comparison* /*out*/, Stream /*stream*/) {
  device::fail_without_cuda();
}

}  // namespace octavo::ops
