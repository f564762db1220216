#pragma once

// How a kernel finds its work among a step's requests, which were complete before the step's
// layers began, and so can be read before it waits.

#include "device/cuda/early_start.cuh"
#include "ops/cuda/block.cuh"
#include "ops/cuda/delta/kernels.h"

namespace octavo::ops::cuda::delta {

/// Within the block.
__device__ __forceinline__ int own_warp() { return static_cast<int>(threadIdx.x / warp_size); }

__device__ __forceinline__ int entry_of(const TensorView& list, int request) {
  return static_cast<const std::int32_t*>(list.data)[request];
}

__device__ __forceinline__ int request_count(const DeltaRule& args) {
  return static_cast<int>(args.requests.counts.shape[0]);
}

/// A request's tokens in this step.
struct Chunk {
  int first_row;
  int count;
  int read;
  int write;

  __device__ __forceinline__ static Chunk of(const DeltaRequests& all, int request) {
    return {entry_of(all.first_rows, request), entry_of(all.counts, request),
            entry_of(all.reads, request), entry_of(all.writes, request)};
  }

  /// Null for zeros.
  __device__ __forceinline__ const float* before(const TensorView& blocks) const {
    return read < 0 ? nullptr : static_cast<const float*>(blocks.data) + read * blocks.strides[0];
  }

  __device__ __forceinline__ float* after(const TensorView& blocks) const {
    return static_cast<float*>(blocks.data) + write * blocks.strides[0];
  }
};

/// The sum over the lanes up to this one.
template <class T>
__device__ __forceinline__ T running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const T earlier = __shfl_up_sync(all_lanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

struct Task {
  int request;  ///< negative if there is no such task
  int index;    ///< among the request's
};

/// Task `index` of the step, if each long request has `tasks_of(its tokens)`. For a whole warp.
template <class TasksOf>
__device__ __forceinline__ Task find_task(const DeltaRule& args, int index, TasksOf tasks_of) {
  for (int first = 0; first < request_count(args); first += warp_size) {
    const int request = first + lane_index();
    const int count = request < request_count(args) ? entry_of(args.requests.counts, request) : 0;
    const int tasks = count > most_short_tokens ? tasks_of(count) : 0;
    const int end = running_sum(tasks);
    if (const unsigned beyond = __ballot_sync(all_lanes, end > index)) {
      const int lane = __ffs(static_cast<int>(beyond)) - 1;
      return {first + lane, index - __shfl_sync(all_lanes, end - tasks, lane)};
    }
    index -= __shfl_sync(all_lanes, end, warp_size - 1);
  }
  return {-1, 0};
}

/// A block with no task leaves at once, to make room. One waits, to keep the kernels in order.
__device__ __forceinline__ void await_inputs_of(const Task& task) {
  release_next_kernel();
  if (task.request >= 0 || (blockIdx.x == 0 && blockIdx.y == 0)) await_previous_kernel();
}

}  // namespace octavo::ops::cuda::delta
