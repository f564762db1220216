#pragma once

#include "ops/cuda/route.h"
#include "ops/cuda/top_k.cuh"

namespace octavo::ops::cuda {

/// Kernels are compiled for this many experts, most also for twice as many, and for `max_experts`.
constexpr int usual_experts = 128;
constexpr int many_experts = 2 * usual_experts;

__device__ __forceinline__ int own_warp() { return static_cast<int>(threadIdx.x / warp_size); }

__device__ __forceinline__ bool is_present(const RoutedTokens& tokens, int token) {
  if (token >= tokens.x.shape[0]) return false;
  if (tokens.presence.data == nullptr) return true;
  const int words = size_of(tokens.presence.dtype) / 4;  // the last one has the sign
  return static_cast<const std::int32_t*>(tokens.presence.data)[(token + 1) * words - 1] >= 0;
}

/// Which of a block's tokens chose each expert, a bit for each. It lies in shared memory.
template <int Experts, int Tokens>
struct Votes {
  /// For the whole block, before a barrier.
  __device__ __forceinline__ void clear() {
    for (unsigned expert = threadIdx.x; expert < Experts; expert += blockDim.x) bits[expert] = 0;
  }
  __device__ __forceinline__ void add(int expert, int token) {
    atomicOr(&bits[expert], 1U << token);
  }

  __device__ __forceinline__ int count(int expert) const { return __popc(bits[expert]); }
  __device__ __forceinline__ int count_before(int expert, int token) const {
    return __popc(bits[expert] & ((1U << token) - 1));
  }

  unsigned bits[Experts];
  int chosen[Tokens][max_top_k];
};

/// For the first two lanes of a warp, at least.
__device__ __forceinline__ void count_reached(const RoutedTokens& tokens, int experts) {
  auto* totals = static_cast<unsigned long long*>(tokens.reached.data);
  if (totals != nullptr && lane_index() < 2)
    atomicAdd(totals + lane_index(), lane_index() == 0 ? experts : 1);
}

}  // namespace octavo::ops::cuda
