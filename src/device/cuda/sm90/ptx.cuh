#pragma once

// Named wrappers over Hopper's barriers and register controls.

#include "device/cuda/ptx.cuh"

namespace octavo::device::cuda {

/// A barrier in shared memory that completes a phase each time a fixed number of warps has arrived.
class PhaseBarrier {
 public:
  __device__ __forceinline__ void initialise(int warps) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(warps) : "memory");
  }

  /// Back to its first phase. Nothing may be waiting for it, or on its way to it.
  __device__ __forceinline__ void initialise_again(int warps) {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
    initialise(warps);
  }

  /// For the whole warp.
  __device__ __forceinline__ void arrive() {
    __syncwarp();
    asm volatile(
        "{ .reg .pred chosen;\n"
        "  elect.sync _|chosen, 0xffffffff;\n"
        "  @chosen mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address())
        : "memory");
  }

  /// For one thread, which arrives at this barrier's twin in a block of the cluster.
  __device__ __forceinline__ void arrive_in_block(int block) {
    asm volatile(
        "{ .reg .b32 twin;\n"
        "  mapa.shared::cluster.u32 twin, %0, %1;\n"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(block)
        : "memory");
  }

  /// Waits for the end of the latest phase with this parity. Phase -1 ended at initialisation.
  __device__ __forceinline__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again:\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  /// Whether `wait(parity)` would return at once.
  __device__ __forceinline__ bool has_ended(int parity) const {
    int ended;
    asm volatile(
        "{ .reg .pred done;\n"
        "  mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "  selp.b32 %0, 1, 0, done; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  __device__ __forceinline__ SharedAddress address() const { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

/// A place in a ring. It carries on from one task to the next.
template <int Stages>
struct Cursor {
  int stage = 0;
  int lap = 0;  ///< its parity

  __device__ __forceinline__ Cursor next() const {
    return stage + 1 == Stages ? Cursor{0, lap ^ 1} : Cursor{stage + 1, lap};
  }
};

/// Makes this thread's writes to shared memory visible to `wgmma`, once a barrier follows.
__device__ __forceinline__ void publish_to_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// The reverse of `load_four_matrices`.
__device__ __forceinline__ void store_four_matrices(SharedAddress row, const Fragment& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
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
