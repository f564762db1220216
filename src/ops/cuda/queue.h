#pragma once

#include "device/cuda/runtime.h"

namespace octavo::ops::cuda {

/// A stream and its device.
class Queue {
 public:
  Queue(Device device, Stream stream)
      : index_(device.index), stream_(device::cuda::native(stream)) {}

  /// Calls `launcher(arguments..., stream)` on the device.
  template <class Launcher, class... Arguments>
  void call(Launcher launcher, const Arguments&... arguments) const {
    const device::cuda::DeviceScope scope(index_);
    launcher(arguments..., stream_);
    device::cuda::check(cudaGetLastError(), "ops: launching a kernel");
  }

  /// The same, unless `rows` has none.
  template <class Launcher, class... Arguments>
  void launch(const TensorView& rows, Launcher launcher, const Arguments&... arguments) const {
    if (rows.shape[0] > 0) call(launcher, arguments...);
  }

 private:
  int index_;
  cudaStream_t stream_;
};

}  // namespace octavo::ops::cuda
