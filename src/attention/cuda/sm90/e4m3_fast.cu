#include "attention/cuda/sm90/kernel.cuh"

namespace octavo::attention::cuda::sm90 {
template Kernel kernel_for<DType::e4m3, Math::fast, Scoring::plain>(int head_dim);
}  // namespace octavo::attention::cuda::sm90
