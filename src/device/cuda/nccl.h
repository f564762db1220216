#pragma once

// The few calls of NCCL 2 that Octavo makes. They are declared here so that building needs no NCCL.

#include <cuda_runtime_api.h>

#include <cstddef>

#include "octavo/tensor.h"

namespace octavo::device::cuda {

class Nccl {
 public:
  using Handle = struct Opaque*;

  /// Opens the library, or throws a `DeviceError` that says how to get it.
  Nccl();

  /// Fills `handles` with those of GPUs 0 to `count` - 1.
  void connect(Handle* handles, int count) const;
  void all_reduce(Handle handle, const TensorView& tensor, cudaStream_t stream) const;
  /// `target` gets every rank's `bytes`, in the ranks' order.
  void all_gather(Handle handle, const void* source, void* target, std::size_t bytes,
                  cudaStream_t stream) const;
  /// Throws if something has gone wrong in the background.
  void check_health(Handle handle) const;
  /// Ends its kernels and frees it. The last of a group waits until no graph refers to any of them.
  void abort(Handle handle) const { abort_(handle); }

 private:
  void check(int status, const char* operation) const;

  int (*init_all_)(Handle*, int, const int*) = nullptr;
  int (*all_reduce_)(const void*, void*, std::size_t, int, int, Handle, cudaStream_t) = nullptr;
  int (*all_gather_)(const void*, void*, std::size_t, int, Handle, cudaStream_t) = nullptr;
  int (*background_status_)(Handle, int*) = nullptr;
  int (*abort_)(Handle) = nullptr;
  const char* (*status_text_)(int) = nullptr;
};

}  // namespace octavo::device::cuda
