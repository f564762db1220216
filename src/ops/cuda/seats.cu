// The kernels that begin and end a step, and a drafter's pass.

#include <algorithm>

#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "ops/cuda/block.cuh"
#include "ops/cuda/kernels.h"
#include "ops/draft_updates.h"

namespace octavo::ops::cuda {
namespace {

constexpr int threads = 256;
constexpr int lookup_threads = 1024;

struct Block {
  __device__ __forceinline__ static int rank() { return static_cast<int>(threadIdx.x); }
  __device__ __forceinline__ static int size() { return static_cast<int>(blockDim.x); }
  __device__ __forceinline__ static void sync() { __syncthreads(); }
  __device__ __forceinline__ static std::uint32_t max(std::uint32_t value) {
    return reduce_block(value, Max{});
  }
};

// In a step's kernels, a block takes a chunk at a time.

/// The last block writes the padding.
__global__ void __launch_bounds__(threads)
    begin_step_kernel(const __grid_constant__ SeatedStep step) {
  const int teams = static_cast<int>(gridDim.x) - 1;
  const auto own = static_cast<int>(blockIdx.x);
  if (own == teams) return pad_step(Block{}, step);
  const int chunks = step.header->chunks;
  for (int index = own; index < chunks; index += teams) ChunkStart(Block{}, step, index).run();
}

__global__ void __launch_bounds__(lookup_threads)
    end_step_kernel(const __grid_constant__ SeatedStep step) {
  const int chunks = step.header->chunks;
  await_inputs();
  for (auto index = static_cast<int>(blockIdx.x); index < chunks; index += gridDim.x) {
    end_chunk(Block{}, step, index);
  }
}

__global__ void __launch_bounds__(threads)
    next_tokens_kernel(const __grid_constant__ SeatedStep step, std::int32_t* out) {
  const int requests = step.header->requests;
  for (auto index = static_cast<int>(blockIdx.x); index < requests; index += gridDim.x) {
    ops::list_next_tokens(Block{}, step, index, out);
  }
}

// A pass's kernels are one block, in which a thread takes a chunk at a time.

__global__ void __launch_bounds__(threads)
    begin_pass_kernel(const __grid_constant__ DraftPass pass) {
  const StepHeader& header = *pass.step.header;
  for (int i = Block::rank(); i < header.requests; i += threads)
    begin_proposal(pass, header.chunk(i));
  pad_pass(Block{}, pass);
}

__global__ void __launch_bounds__(threads) end_pass_kernel(const __grid_constant__ DraftPass pass) {
  const StepHeader& header = *pass.step.header;
  await_inputs();
  for (int i = Block::rank(); i < header.requests; i += threads)
    end_proposal(pass, header.chunk(i));
}

__global__ void empty_kernel() {}

unsigned teams_of(const SeatedStep& step) { return std::max(step.arrays.padded_requests, 1); }

}  // namespace

void begin_step(const SeatedStep& step, cudaStream_t stream) {
  begin_step_kernel<<<teams_of(step) + 1, threads, 0, stream>>>(step);
}

void end_step(const SeatedStep& step, cudaStream_t stream) {
  const int block = step.seats.histories != nullptr ? lookup_threads : warp_size;
  launch_early(end_step_kernel, {teams_of(step), block}, stream, step);
}

void list_next_tokens(const SeatedStep& step, std::int32_t* out, cudaStream_t stream) {
  next_tokens_kernel<<<teams_of(step), threads, 0, stream>>>(step, out);
}

void begin_pass(const DraftPass& pass, cudaStream_t stream) {
  begin_pass_kernel<<<1, threads, 0, stream>>>(pass);
  // Without tokens, no plan follows to keep the kernels that start early from reading too soon.
  if (pass.width == 0) empty_kernel<<<1, 1, 0, stream>>>();
}

void end_pass(const DraftPass& pass, cudaStream_t stream) {
  launch_early(end_pass_kernel, {1, threads}, stream, pass);
}

}  // namespace octavo::ops::cuda
