#pragma once

// Messages between the blocks of a cluster, straight into each other's shared memory.

#include "device/cuda/sm90/ptx.cuh"

namespace octavo::device::cuda {

/// Counts the bytes that blocks send to this one, once. It needs no fence, which would also wait
/// for the sender's writes to global memory.
class Inbox {
 public:
  /// For one thread. The cluster must meet before anything is sent.
  __device__ __forceinline__ void initialise() { barrier_.initialise(1); }

  /// For one thread, at any time after that meeting.
  __device__ __forceinline__ void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier_.address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Writes to `target`'s twin in a block, and counts that in this inbox's twin.
  __device__ __forceinline__ void send(int block, float* target, float value) const {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(
            twin(block, shared_address(target))),
        "r"(twin(block, barrier_.address())), "r"(__float_as_uint(value))
        : "memory");
  }

  /// Until all the bytes are here. A block must not end before they are.
  __device__ __forceinline__ void wait() {
    asm volatile(
        "{ .reg .pred done;\n"
        "again:\n"
        "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;\n"
        "  @!done bra again; }" ::"r"(barrier_.address())
        : "memory");
  }

 private:
  __device__ __forceinline__ static SharedAddress twin(int block, SharedAddress own) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(own) : "r"(block));
    return own;
  }

  PhaseBarrier barrier_;
};

}  // namespace octavo::device::cuda
