#include "attention/cuda/sm90/kernel.cuh"

namespace octavo::attention::cuda::sm90 {
template Kernel kernel_for<DType::e5m2, Math::exact>(int head_dim);
}  // namespace octavo::attention::cuda::sm90
