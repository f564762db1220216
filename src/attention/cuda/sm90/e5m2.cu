#include "attention/cuda/sm90/kernel.cuh"

namespace octavo::attention::cuda::sm90 {
template Kernel kernel_for<DType::e5m2, Math::exact, Scoring::plain>(int head_dim);
template Kernel kernel_for<DType::e5m2, Math::exact, Scoring::general>(int head_dim);
}  // namespace octavo::attention::cuda::sm90
