#pragma once

// From sm_90 on, a kernel may start while the one before it is still running. A step of few tokens
// is hundreds of short kernels, and this hides most of the time between them.

#include "device/cuda/ptx.cuh"
#include "device/cuda/early_start.cuh"
#include "device/cuda/runtime.h"

namespace octavo::ops::cuda {

/// Lets the next kernel start, and waits until the previous one's writes are visible. Until then, a
/// kernel may touch nothing but weights and what the host copied.
__device__ __forceinline__ void await_inputs() {
  device::cuda::release_next_kernel();
  device::cuda::await_previous_kernel();
}

/// Has a grid's first block bring a vector of weights, if there is one, into L2 while it waits.
__device__ __forceinline__ void prefetch_vector(const float* vector, std::int64_t size) {
  constexpr int line = 32;
  if (vector == nullptr || blockIdx.x != 0 || blockIdx.y != 0) return;
  for (unsigned i = threadIdx.x * line; i < size; i += blockDim.x * line) {
    attention::cuda::prefetch_to_l2(vector + i);
  }
}

struct Launch {
  dim3 grid;
  int block;
  int shared_bytes = 0;
};

/// For a kernel that keeps to the rule of `await_inputs`.
template <class... Parameters, class... Arguments>
void launch_early(void (*kernel)(Parameters...), Launch launch, cudaStream_t stream,
                  const Arguments&... arguments) {
  cudaFuncAttributes compiled{};
  device::cuda::check(cudaFuncGetAttributes(&compiled, kernel), "ops: loading a kernel");
  if (launch.shared_bytes > compiled.maxDynamicSharedSizeBytes) {
    device::cuda::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             launch.shared_bytes),
                        "ops: loading a kernel");
  }
  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = launch.grid,
                                  .blockDim = dim3(launch.block),
                                  .dynamicSmemBytes = static_cast<std::size_t>(launch.shared_bytes),
                                  .stream = stream,
                                  .attrs = &early_start,
                                  .numAttrs = compiled.ptxVersion >= 90 ? 1U : 0U};
  device::cuda::check(cudaLaunchKernelEx(&config, kernel, arguments...), "ops: launching a kernel");
}

}  // namespace octavo::ops::cuda
