#include "ops/cuda/packed/mma.cuh"

namespace octavo::ops::cuda::packed {
template void multiply_by_mma<DType::bf16>(const Job&, cudaStream_t);
}  // namespace octavo::ops::cuda::packed
