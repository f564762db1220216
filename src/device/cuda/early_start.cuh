#pragma once

// On Hopper, a kernel launched for it may set itself up while the one before it is still running.

namespace octavo::device::cuda {

/// Lets the next kernel in the stream start its own set-up.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Waits until the previous kernel in the stream has ended and its writes are visible.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace octavo::device::cuda
