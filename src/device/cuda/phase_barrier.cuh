#pragma once

// PTX's `mbarrier`, and a place in a ring of stages that such barriers guard.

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
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred chosen;\n"
        "  elect.sync _|chosen, 0xffffffff;\n"
        "  @chosen mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address())
        : "memory");
#else
    if (lane_index() == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
#endif
  }

  /// For one thread, which counts as a warp. It arrives once its `copy_async` so far have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  /// For one thread, which arrives at this barrier's twin in a block of the cluster. From sm_90 on.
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
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred done;\n"
        "again:\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
#else
    while (!has_ended(parity)) __nanosleep(20);  // a spinning warp would slow its neighbours
#endif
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

}  // namespace octavo::device::cuda
