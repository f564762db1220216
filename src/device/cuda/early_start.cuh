#pragma once

// Programmatic dependent launch: from sm_90 on, a kernel may start while the one before it is still
// running. A step of few tokens is hundreds of short kernels, and this hides most of the time
// between them. Until it has waited, such a kernel may write nothing, and read only what is known
// to be complete: weights, what the host copied, and the output of a kernel whose successor waits
// before it releases the next. At least one of its blocks must wait, or the order would break.
// Only a hint, which can change no result, may be worked out from other memory and written early.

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

/// Both, for a kernel that is set up.
__device__ __forceinline__ void await_inputs() {
  release_next_kernel();
  await_previous_kernel();
}

}  // namespace octavo::device::cuda
