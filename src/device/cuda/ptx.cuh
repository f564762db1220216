#pragma once

// Named wrappers over the instructions that every GPU from sm_80 on has.

#include <cstdint>

#include "device/cuda/elements.cuh"

namespace octavo::device::cuda {

/// An address in shared memory.
using SharedAddress = std::uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

/// Tiles are computed by warpgroups: four warps, of which a block has one or more.
constexpr int group_warps = 4;
constexpr int group_threads = group_warps * warp_size;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % warp_size); }

/// The same, but kept in a register: the assembler would rather read it anew, which is slow.
__device__ __forceinline__ unsigned held_lane_index() {
  return __shfl_sync(all_lanes, threadIdx.x, lane_index()) % warp_size;
}

/// Within the warpgroup.
__device__ __forceinline__ int thread_index() {
  return static_cast<int>(threadIdx.x % group_threads);
}

// The next two go through a shuffle, which tells the compiler that the whole warp agrees.

/// Within the warpgroup.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(all_lanes, thread_index() / warp_size, 0);
}

__device__ __forceinline__ int group_index() {
  return __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / group_threads), 0);
}

/// A barrier for the warpgroup alone. Hardware barriers 1 to 3 are kept for this.
__device__ __forceinline__ void sync_group() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / group_threads) : "memory");
}

/// The same, and whether `condition` holds in any of its threads.
__device__ __forceinline__ bool sync_group_any(bool condition) {
  int any = 0;
  asm volatile(
      "{ .reg .pred own, all;\n"
      "  setp.ne.s32 own, %1, 0;\n"
      "  bar.red.or.pred all, %2, 128, own;\n"
      "  selp.s32 %0, 1, 0, all; }"
      : "=r"(any)
      : "r"(static_cast<int>(condition)), "r"(1 + threadIdx.x / group_threads)
      : "memory");
  return any != 0;
}

/// Whether other blocks will want the same bytes from L2.
enum class Reuse : std::uint8_t { likely, unlikely };

/// Starts to copy 16 bytes past L1. If not `present`, it reads nothing and writes zeros.
template <Reuse Expected>
__device__ __forceinline__ void copy_async(SharedAddress target, const void* source, bool present) {
  const int bytes = present ? 16 : 0;
  if constexpr (Expected == Reuse::likely) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(bytes)
                 : "memory");
  } else {
    std::uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target),
                 "l"(source), "r"(bytes), "l"(policy)
                 : "memory");
  }
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Closes the group of this thread's copies since the last commit.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until no more than this thread's `Pending` latest groups are unfinished.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Four 8 × 8 matrices of 16-bit numbers. Lane l holds row l / 4, columns 2 (l % 4) and the next.
struct Fragment {
  std::uint32_t words[4];

  __device__ __forceinline__ std::uint32_t operator[](int i) const { return words[i]; }
};

/// Lanes 8 i to 8 i + 7 give the addresses of matrix i's rows.
template <bool Transpose>
__device__ __forceinline__ Fragment load_four_matrices(SharedAddress row) {
  std::uint32_t a, b, c, d;
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(row));
  }
  return {{a, b, c, d}};
}

template <bool Transpose>
__device__ __forceinline__ uint2 load_two_matrices(SharedAddress row) {
  uint2 words;
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "r"(row));
  }
  return words;
}

__device__ __forceinline__ std::uint32_t transpose_matrix(std::uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

/// C (16 × 8) += A (16 × 16) × B (16 × 8). With g = lane / 4 and t = lane % 4, `top` is
/// C[g][2 t], `top_next` is C[g][2 t + 1], and the two `bottom` are eight rows down.
template <DType Math>
__device__ __forceinline__ void multiply_add(const Fragment& a, std::uint32_t b_first,
                                             std::uint32_t b_second, float& top, float& top_next,
                                             float& bottom, float& bottom_next) {
#define OCTAVO_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(top), "+f"(top_next), "+f"(bottom), "+f"(bottom_next)           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second))
  if constexpr (Math == DType::bf16) {
    OCTAVO_MMA("bf16");
  } else {
    OCTAVO_MMA("f16");
  }
#undef OCTAVO_MMA
}

/// Adds 1 to a counter, or resets it if it held `last`, and returns what it held. Earlier writes
/// are visible to whoever counts later.
__device__ __forceinline__ unsigned count_arrival(unsigned* counter, unsigned last) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(last)
               : "memory");
  return before;
}

constexpr float log2_e = 1.4426950409F;

/// 2^x in one instruction; subnormal results become 0.
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace octavo::device::cuda
