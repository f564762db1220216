#pragma once

// 16-bit activations times packed weights. Two warps stream weights through a ring in shared
// memory, two add the matching columns of x, and eight multiply. Each of those decodes its own
// strips in registers, once for all tokens. The weights are the tensor cores' A operand, so a few
// tokens waste little.
//
// `Cores` has what depends on the GPU's instructions: `Input`, which copies x; `become_consumer`
// and `become_producer`; and `multiply`, which adds up a task's steps.

#include "device/cuda/launch.h"
#include "ops/cuda/packed/epilogue.cuh"
#include "ops/cuda/packed/weight_feed.cuh"

namespace octavo::ops::cuda::packed {

constexpr int consumer_threads = consumer_warps * warp_size;
constexpr int threads = consumer_threads + 2 * feed_threads;

/// Calls `function` with the fewest tokens, from half the tile's on, that the cores can take in
/// place of `tokens`.
template <class S, int Tokens = S::tokens / 2, class Function>
__device__ __forceinline__ void with_tokens(int tokens, Function function) {
  if constexpr (Tokens < S::tokens) {
    if (tokens > Tokens) return with_tokens<S, Tokens + std::min(Tokens, 32)>(tokens, function);
  }
  function(std::integral_constant<int, Tokens>{});
}

template <class S, class Cores>
__device__ __forceinline__ void consume(const Job& job, Ring<S> ring, int warp) {
  const auto lane = static_cast<int>(held_lane_index());
  for_each_task<S>(job, [&](const Task& task) {
    const TaskEpilogue<S> epilogue(job, task, warp, lane);
    Sums<S> sums = {};
    await_previous_kernel();
    with_tokens<S>(max(task.tokens, job.least_tokens), [&](auto tokens) {
      Cores::template multiply<tokens.value>(ring, task.end - task.begin,
                                             job.gemm.weights.packed.layout, warp, lane, sums);
    });
    epilogue.store(sums);
  });
}

/// With few tokens, a block leaves registers for the small kernels on either side of it.
template <class S>
constexpr int registers = S::tokens <= 16 ? 64 : 168;

template <class S, class Cores>
__global__ void __maxnreg__(registers<S>)
    packed_gemm_kernel(const __grid_constant__ Job job,
                       const __grid_constant__ typename Cores::Input input, int size) {
  extern __shared__ __align__(1024) std::byte memory[];
  if (!job.gemm.groups.are_new) release_next_kernel();
  auto* stages = reinterpret_cast<S*>(memory);
  if (static_cast<int>(threadIdx.x) < size) {
    stages[threadIdx.x].full.initialise(feed_threads + Cores::Input::template arrivals<S>);
    stages[threadIdx.x].free.initialise(consumer_warps);
    input.prepare();
  }
  __syncthreads();  // the barriers exist

  const Ring<S> ring(stages, size);
  const int warp = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0);
  if (warp < consumer_warps) {
    Cores::template become_consumer<S>();
    consume<S, Cores>(job, ring, warp);
  } else {
    Cores::template become_producer<S>();
    const auto thread = static_cast<int>(threadIdx.x % feed_threads);
    warp < consumer_warps + feed_threads / warp_size ? feed_weights(job, ring, thread)
                                                     : input.feed(job, ring, thread);
    commit_copies();
    wait_for_copies<0>();  // a thread's copies must not outlive it
  }
  await_previous_kernel();  // even with no task
}

/// Launches the kernel if the job has this tiling.
template <class C, class Cores, const Tiling& T>
void launch_if_tiled(const Job& job, cudaStream_t stream) {
  if (job.tiling != T) return;
  using S = Stage<C, T.warp_strips, T.tokens, T.step_bytes>;
  static_assert(2 * sizeof(S) <= 99 << 10, "the limit of sm_86 and sm_89");
  const auto stages = static_cast<int>(job.shared_bytes / sizeof(S));
  launch_early(packed_gemm_kernel<S, Cores>,
               {static_cast<unsigned>(job.shares.blocks), threads, stages * sizeof(S)}, stream, job,
               typename Cores::Input(job.gemm.x), stages);
}

}  // namespace octavo::ops::cuda::packed
