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
  int cluster = 1;  ///< blocks; more than one needs sm_90
};

/// If the kernel `starts_early`, it keeps to the rule in early_start.cuh.
inline cudaError_t launch_kernel(const void* kernel, const Launch& launch, bool starts_early,
                                 void** arguments, cudaStream_t stream) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = launch.grid,
                                  .blockDim = dim3(launch.block),
                                  .dynamicSmemBytes = launch.shared_bytes,
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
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
