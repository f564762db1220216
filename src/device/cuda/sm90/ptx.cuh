#pragma once

// Named wrappers over Hopper's fences, barriers and register controls.

#include "device/cuda/phase_barrier.cuh"

namespace octavo::device::cuda {

/// Makes this thread's writes to shared memory visible to `wgmma`, once a barrier follows.
__device__ __forceinline__ void publish_to_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// The reverse of `load_four_matrices`.
template <bool Transpose = false>
__device__ __forceinline__ void store_four_matrices(SharedAddress row, const Fragment& words) {
  if constexpr (Transpose) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

/// Rounds four numbers to e4m3, the first into the lowest byte.
__device__ __forceinline__ std::uint32_t pack_e4m3(const float* four) {
  std::uint32_t word;
  asm("{ .reg .b16 low, high;\n"
      "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
  return word;
}

/// Waits at a hardware barrier until another warpgroup has come to it.
__device__ __forceinline__ void sync_two_groups(int barrier) {
  asm volatile("bar.sync %0, 256;" ::"r"(barrier) : "memory");
}

/// Comes to that barrier, and goes on.
__device__ __forceinline__ void arrive_for_two_groups(int barrier) {
  asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory");
}

template <int Count>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace octavo::device::cuda
