#include "device/cuda/ordered_sum.h"

#include "device/cuda/elements.cuh"
#include "device/cuda/runtime.h"

namespace octavo::device::cuda {
namespace {

__global__ void sum_kernel(const __grid_constant__ OrderedSum sum) {
  const std::int64_t first = sum.begin + (blockIdx.x * blockDim.x + threadIdx.x) * Octet::size;
  for (std::int64_t at = first; at < sum.end; at += gridDim.x * blockDim.x * Octet::size) {
    Octet total{};
    for (int term = 0; term < sum.term_count; ++term) {
      const Octet values = Octet::load(sum.terms[term], sum.dtype, at);
      for (int i = 0; i < Octet::size; ++i) total[i] += values[i];
    }
    for (int target = 0; target < sum.target_count; ++target) {
      if (sum.dtype == DType::f32) {
        static_cast<Octet*>(sum.targets[target])[at / Octet::size] = total;
      } else {
        total.store(sum.targets[target], sum.dtype, at);
      }
    }
  }
}

}  // namespace

void queue_sum(const OrderedSum& sum, cudaStream_t stream) {
  sum_kernel<<<128, 256, 0, stream>>>(sum);
  check(cudaGetLastError(), "device.all_reduce");
}

}  // namespace octavo::device::cuda
