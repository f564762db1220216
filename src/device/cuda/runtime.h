#pragma once

// The CUDA runtime as Octavo's own CUDA code calls it.

#include <cuda_runtime_api.h>

#include "core/check.h"
#include "octavo/tensor.h"

namespace octavo::device::cuda {

/// Turns a failed call into an exception, and clears it so that no later call is blamed.
inline void check(cudaError_t status, const char* operation) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  if (status == cudaErrorMemoryAllocation)
    fail<OutOfMemory>(operation, ": the GPU is out of memory");
  fail<DeviceError>(operation, ": ", cudaGetErrorString(status));
}

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

inline int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "device.attribute");
  return value;
}

/// Makes a GPU the thread's current one for a scope, and then puts the caller's back. It never
/// initialises the caller's. Outside a scope, most CUDA calls would.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int index_;
  int previous_ = 0;
  bool previous_has_context_ = false;
};

/// How to get NVIDIA's libraries for this build's version of CUDA.
const char* install_advice();

}  // namespace octavo::device::cuda
