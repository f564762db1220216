#pragma once

// One step along a GEMM's depth: the width of a TMA box.

#include "device/cuda/sm90/tensor_map.cuh"
#include "device/cuda/sm90/wgmma.cuh"
#include "ops/cuda/block.cuh"

namespace octavo::ops::cuda::sm90 {

/// Adds sums (+)= a × bᵀ to a group of products that has begun.
template <DType Format, bool Add, class A, class B, int Columns>
__device__ __forceinline__ void queue_step(const A& a, const B& b, float (&sums)[2][Columns]) {
  multiply_shared<Format, Add>(a.columns_from(0), b.columns_from(0), sums);
#pragma unroll
  for (int byte = 32; byte < TensorMap::box_bytes; byte += 32) {
    multiply_shared<Format, true>(a.columns_from(byte), b.columns_from(byte), sums);
  }
}

/// The same, as a group of its own.
template <DType Format, bool Add, class A, class B, int Columns>
__device__ __forceinline__ void start_step(const A& a, const B& b, float (&sums)[2][Columns]) {
  pin(sums);
  begin_products();
  queue_step<Format, Add>(a, b, sums);
  commit_products();
}

}  // namespace octavo::ops::cuda::sm90
