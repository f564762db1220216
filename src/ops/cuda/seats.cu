// The kernels that begin and end a step. A thread block takes a chunk at a time.

#include <algorithm>

#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "ops/cuda/block.cuh"
#include "ops/cuda/kernels.h"
#include "ops/seat_updates.h"

namespace octavo::ops::cuda {
namespace {

constexpr int threads = 256;

struct Block {
  __device__ __forceinline__ static int rank() { return static_cast<int>(threadIdx.x); }
  __device__ __forceinline__ static int size() { return static_cast<int>(blockDim.x); }
  __device__ __forceinline__ static void sync() { __syncthreads(); }
};

/// The last block writes the padding.
__global__ void __launch_bounds__(threads)
    begin_step_kernel(const __grid_constant__ SeatedStep step) {
  const int teams = static_cast<int>(gridDim.x) - 1;
  const auto own = static_cast<int>(blockIdx.x);
  if (own == teams) return pad_step(Block{}, step);
  const int chunks = step.header->chunks;
  for (int index = own; index < chunks; index += teams) begin_chunk(Block{}, step, index);
}

__global__ void __launch_bounds__(threads)
    end_step_kernel(const __grid_constant__ SeatedStep step) {
  const int chunks = step.header->chunks;
  await_inputs();
  for (auto index = static_cast<int>(blockIdx.x); index < chunks; index += gridDim.x) {
    end_chunk(Block{}, step, index);
  }
}

}  // namespace

void begin_step(const SeatedStep& step, cudaStream_t stream) {
  const int teams = std::max(step.arrays.padded_requests, 1);
  begin_step_kernel<<<teams + 1, threads, 0, stream>>>(step);
}

void end_step(const SeatedStep& step, cudaStream_t stream) {
  const auto teams = static_cast<unsigned>(std::max(step.arrays.padded_requests, 1));
  launch_early(end_step_kernel, {teams, threads}, stream, step);
}

}  // namespace octavo::ops::cuda
