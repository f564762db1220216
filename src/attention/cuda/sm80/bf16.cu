#include "attention/cuda/sm80/kernel.cuh"

namespace octavo::attention::cuda::sm80 {
template Kernel kernel_for<DType::bf16, Scoring::plain>(int head_dim);
template Kernel kernel_for<DType::bf16, Scoring::general>(int head_dim);
}  // namespace octavo::attention::cuda::sm80
