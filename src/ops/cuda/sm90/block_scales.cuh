#pragma once

#include "device/cuda/sm90/tensor_map.cuh"
#include "ops/cuda/gemm.h"

namespace octavo::ops::cuda::sm90 {

// One step of a GEMM with block scales takes one group of columns. Its scales travel through the
// ring with it, since a load by the warps that multiply would stall them.

static_assert(device::cuda::TensorMap::box_bytes == group_columns);

/// That of one block of weights.
class alignas(16) WeightScale {
 public:
  /// `row` is any of the block's stacked rows. It counts as one arrival at `barrier`.
  __device__ __forceinline__ void fetch(const Weights& weights, int row, int step,
                                        device::cuda::PhaseBarrier& barrier) {
    const float* block = weights.scales + row / group_columns * weights.scale_stride;
    device::cuda::copy_bulk(neighbours_, block + step / 4 * 4, sizeof(neighbours_), barrier);
  }

  __device__ __forceinline__ float of(int step) const { return neighbours_[step % 4]; }

 private:
  float neighbours_[4];  ///< the least that TMA copies
};

template <int Tokens>
struct alignas(16) TokenScales {
  /// `first` is a multiple of `row_multiple`. It counts as one arrival at `barrier`.
  __device__ __forceinline__ void fetch(const Operand& x, int first, int count, int step,
                                        device::cuda::PhaseBarrier& barrier) {
    device::cuda::copy_bulk(values, x.scales + step * x.scale_stride() + first,
                            round_up(count, row_multiple) * sizeof(float), barrier);
  }

  float values[Tokens];
};

/// Between a thread's reads of scales and the release of their stage. The release does not wait
/// for a read, which on a busy multiprocessor can take longer than TMA does to refill the stage.
__device__ __forceinline__ void finish_reading_scales() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace octavo::ops::cuda::sm90
