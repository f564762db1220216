#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <type_traits>

#include "device/cuda/runtime.h"

namespace octavo::device::cuda {

struct Launch {
  dim3 grid;
  int block;
  std::size_t shared_bytes = 0;
};

/// If the kernel `starts_early`, it keeps to the rule in early_start.cuh.
inline cudaError_t launch_kernel(const void* kernel, const Launch& launch, bool starts_early,
                                 void** arguments, cudaStream_t stream) {
  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = launch.grid,
                                  .blockDim = dim3(launch.block),
                                  .dynamicSmemBytes = launch.shared_bytes,
                                  .stream = stream,
                                  .attrs = &early_start,
                                  .numAttrs = starts_early ? 1U : 0U};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

/// Loads and launches a kernel that keeps to that rule. It starts early where its code can.
template <class... Parameters>
void launch_early(void (*kernel)(Parameters...), const Launch& launch, cudaStream_t stream,
                  std::type_identity_t<Parameters>... arguments) {
  const auto* entry = reinterpret_cast<const void*>(kernel);
  const auto shared_bytes = static_cast<int>(launch.shared_bytes);
  cudaFuncAttributes compiled{};
  check(cudaFuncGetAttributes(&compiled, entry), "device: loading a kernel");
  if (shared_bytes > compiled.maxDynamicSharedSizeBytes) {
    check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "device: loading a kernel");
  }
  std::array<void*, sizeof...(Parameters)> pointers = {&arguments...};
  check(launch_kernel(entry, launch, compiled.ptxVersion >= 90, pointers.data(), stream),
        "device: launching a kernel");
}

}  // namespace octavo::device::cuda
