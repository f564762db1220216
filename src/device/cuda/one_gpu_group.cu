#include <atomic>

#include "device/cuda/ordered_sum.h"
#include "device/cuda/runtime.h"
#include "device/driver.h"
#include "device/group.h"

namespace octavo::device {
namespace {

constexpr int max_ranks = 8;

/// Holds a stream until the others have got as far. `arrivals` counts each rank's calls, on the
/// device, so that a graph can replay them.
__global__ void await_ranks(volatile unsigned* arrivals, int rank, int ranks,
                            const volatile int* is_released) {
  const unsigned own = arrivals[rank] + 1;
  arrivals[rank] = own;
  for (int other = 0; other < ranks; ++other) {
    while (static_cast<int>(arrivals[other] - own) < 0 && *is_released == 0) __nanosleep(200);
  }
}

class OneGpuGroup final : public Group {
 public:
  OneGpuGroup(const Driver& driver, int size)
      : Group(size),
        index_(driver.device().index),
        arrivals_(driver.allocate(size * sizeof(unsigned))),
        is_released_(driver.allocate_pinned(sizeof(int))) {
    *static_cast<int*>(is_released_.get()) = 0;
    const auto stream = driver.make_stream();
    driver.fill(arrivals_.get(), 0, size * sizeof(unsigned), *stream);
    driver.synchronize(*stream);
  }

 private:
  void sum(int rank, std::span<const TensorView> tensors, Stream stream) override {
    const cuda::DeviceScope scope(index_);
    const std::int64_t octets = tensors[rank].elements() / 8;
    cuda::OrderedSum slice{.term_count = size(),
                           .target_count = size(),
                           .dtype = tensors[rank].dtype,
                           .begin = octets * rank / size() * 8,
                           .end = octets * (rank + 1) / size() * 8};
    for (int i = 0; i < size(); ++i) slice.terms[i] = slice.targets[i] = tensors[i].data;

    await_others(rank, stream);  // every term is written
    cuda::queue_sum(slice, cuda::native(stream));
    await_others(rank, stream);  // and so is every slice of the sum
  }

  /// Many CUDA calls, such as a kernel's first launch, wait until the GPU is idle. So while one
  /// stream waits for another, the threads do nothing but queue what ends that wait.
  void await_others(int rank, Stream stream) {
    meet();
    await_ranks<<<1, 1, 0, cuda::native(stream)>>>(static_cast<unsigned*>(arrivals_.get()), rank,
                                                   size(), static_cast<int*>(is_released_.get()));
    cuda::check(cudaGetLastError(), "device.all_reduce");
    meet();
  }

  void release_devices() override { std::atomic_ref(*static_cast<int*>(is_released_.get())) = 1; }

  int index_;
  Allocation arrivals_;
  Allocation is_released_;  ///< in the host's memory, which the device reads directly
};

}  // namespace

std::unique_ptr<Group> make_one_gpu_group(int index, int size) {
  require(size <= max_ranks, "device: at most ", max_ranks, " ranks can share a GPU, not ", size);
  return std::make_unique<OneGpuGroup>(*open_cuda(index), size);
}

}  // namespace octavo::device
