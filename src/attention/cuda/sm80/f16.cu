#include "attention/cuda/sm80/kernel.cuh"

namespace octavo::attention::cuda::sm80 {
template Kernel kernel_for<DType::f16, Scoring::plain>(int, std::size_t);
template Kernel kernel_for<DType::f16, Scoring::general>(int, std::size_t);
}  // namespace octavo::attention::cuda::sm80
