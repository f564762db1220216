#pragma once

// Prefetches into L2, which one thread of a GEMM's block makes while the block waits for its input.

#include "device/cuda/sm90/tensor_map.cuh"
#include "ops/cuda/sm90/streamed_gemm.h"

namespace octavo::ops::cuda::sm90 {

using device::cuda::PhaseBarrier;
using device::cuda::TensorMap;

/// Spaces out early reads. Any faster, and the kernels that the step waits for would queue behind
/// them.
class Pace {
 public:
  /// `has_input` ends the wait.
  __device__ __forceinline__ Pace(const PhaseBarrier& has_input, int cycles)
      : has_input_(has_input), cycles_(cycles) {
    due_ = clock64();
  }

  /// Waits until the next read is due, and returns false if it is too late for that.
  __device__ __forceinline__ bool await_turn() {
    do {
      if (has_input_.has_ended(0)) return false;
    } while (clock64() < due_);
    due_ += cycles_;
    return true;
  }

 private:
  const PhaseBarrier& has_input_;
  const int cycles_;
  std::int64_t due_;
};

/// Brings rows of the next GEMM's weights into L2. They are scattered, so that each of its boxes
/// will draw on both L2 and memory.
__device__ __forceinline__ void read_next_weights(const TensorView& next,
                                                  const PhaseBarrier& has_input) {
  constexpr unsigned room = 20 << 20;
  constexpr unsigned scatter = 2531;  // a prime
  constexpr int bytes_per_cycle = 8;  // for each block, beside attention
  const auto rows = static_cast<unsigned>(next.shape[0]);
  const auto row_bytes = static_cast<unsigned>(next.shape[1] * size_of(next.dtype));
  Pace pace(has_input, static_cast<int>(row_bytes / bytes_per_cycle));
  for (unsigned i = blockIdx.x; i < min(rows, room / row_bytes) && pace.await_turn();
       i += gridDim.x) {
    device::cuda::prefetch_bulk(
        static_cast<const std::byte*>(next.data) + i * scatter % rows * std::size_t{row_bytes},
        row_bytes);
  }
}

/// While tokens are routed that can reach most experts, the first experts may as well come into L2:
/// some boxes of each block's first share, supposing that group i has expert i. They are spread
/// over the share's `parts`, which are the gate and up rows if there are two.
__device__ __forceinline__ void read_first_experts(const TensorMap& map, const Gemm& gemm,
                                                   const Shares& shares, int parts,
                                                   const PhaseBarrier& has_input) {
  constexpr int box_bytes = Streamed::tile_rows * Streamed::step_bytes;
  constexpr int room = (36 << 20) / box_bytes;
  constexpr int bytes_per_cycle = 2000;  // for all blocks
  const int outputs = gemm.weights.outputs;
  if (2 * gemm.groups.max_count * std::int64_t{outputs} < gemm.weights.elements.shape[0]) return;
  const Shares::Share share = shares[static_cast<int>(blockIdx.x)];
  const int boxes = parts * shares.steps;
  const int wanted = min(boxes, room / shares.blocks);
  Pace pace(has_input, box_bytes * shares.blocks / bytes_per_cycle);
  for (int i = 0; i < wanted && pace.await_turn(); ++i) {
    const int box = i * boxes / wanted;
    map.prefetch(share.group * outputs + box / shares.steps * (outputs / parts) + share.row,
                 box % shares.steps);
  }
}

}  // namespace octavo::ops::cuda::sm90
