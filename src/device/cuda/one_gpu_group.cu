#include <atomic>

#include "device/cuda/elements.cuh"
#include "device/cuda/runtime.h"
#include "device/driver.h"
#include "device/group.h"

namespace octavo::device {
namespace {

constexpr int max_ranks = 8;

struct Terms {
  void* data[max_ranks];
  int count;
  DType dtype;
};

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

/// Sums the octets [begin, end) in float32, and writes them to every rank.
__global__ void sum_slice(Terms terms, std::int64_t begin, std::int64_t end) {
  using cuda::Octet;
  for (std::int64_t octet = begin + blockIdx.x * blockDim.x + threadIdx.x; octet < end;
       octet += gridDim.x * blockDim.x) {
    Octet total{};
    for (int rank = 0; rank < terms.count; ++rank) {
      const Octet term = Octet::load(terms.data[rank], terms.dtype, octet * Octet::size);
      for (int i = 0; i < Octet::size; ++i) total[i] += term[i];
    }
    for (int rank = 0; rank < terms.count; ++rank) {
      if (terms.dtype == DType::f32) {
        static_cast<Octet*>(terms.data[rank])[octet] = total;
      } else {
        total.store(terms.data[rank], terms.dtype, octet * Octet::size);
      }
    }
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
    Terms terms{.data = {}, .count = size(), .dtype = tensors[rank].dtype};
    for (int other = 0; other < size(); ++other) terms.data[other] = tensors[other].data;
    const std::int64_t octets = tensors[rank].elements() / cuda::Octet::size;

    await_others(rank, stream);  // every term is written
    sum_slice<<<128, 256, 0, cuda::native(stream)>>>(terms, octets * rank / size(),
                                                     octets * (rank + 1) / size());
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
