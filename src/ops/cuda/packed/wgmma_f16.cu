#include "ops/cuda/packed/wgmma.cuh"

namespace octavo::ops::cuda::packed {
template void multiply_by_wgmma<DType::f16>(const Job&, cudaStream_t);
}  // namespace octavo::ops::cuda::packed
