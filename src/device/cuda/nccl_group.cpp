#include <algorithm>
#include <atomic>
#include <chrono>
#include <shared_mutex>
#include <thread>

#include "device/cuda/nccl.h"
#include "device/cuda/ordered_sum.h"
#include "device/cuda/runtime.h"
#include "device/driver.h"
#include "device/group.h"

namespace octavo::device {
namespace {

using namespace std::chrono_literals;

/// NCCL's kernels wait for a failed GPU for ever, and that GPU's thread may be waiting too, and not
/// notice. So a thread of the group's own watches the GPUs, and ends the kernels after any failure.
class NcclGroup final : public Group {
 public:
  NcclGroup(int size, bool is_ordered) : Group(size), handles_(size) {
    for (int rank = 0; rank < size; ++rank) {
      probes_.push_back(open_cuda(rank)->make_stream());
      if (is_ordered) gathered_.push_back(open_cuda(rank)->allocate(size * slice_bytes));
    }
    nccl_.connect(handles_.data(), size);
    watcher_ = std::thread(&NcclGroup::watch, this);
  }

  ~NcclGroup() override {
    is_ending_ = true;
    watcher_.join();
  }

 private:
  static constexpr std::int64_t slice_bytes = 8 << 20;

  void sum(int rank, std::span<const TensorView> terms, Stream stream) override {
    {
      const std::shared_lock in_use(handles_mutex_);
      throw_if_failed();
      const cuda::DeviceScope scope(rank);
      if (gathered_.empty()) {
        nccl_.all_reduce(handles_[rank], terms[rank], cuda::native(stream));
      } else {
        sum_in_order(rank, terms[rank], cuda::native(stream));
      }
    }
    // Many CUDA calls, such as a kernel's first launch, wait for the GPU and may hold a lock of the
    // whole process. No thread makes one until the kernels that its GPU waits for are queued.
    meet();
  }

  /// NCCL's own order depends on an element's place in its tensor.
  void sum_in_order(int rank, const TensorView& tensor, cudaStream_t stream) {
    const std::int64_t total = tensor.elements() * size_of(tensor.dtype);
    auto* gathered = static_cast<std::byte*>(gathered_[rank].get());
    for (std::int64_t done = 0; done < total; done += slice_bytes) {
      const std::int64_t bytes = std::min(slice_bytes, total - done);
      cuda::OrderedSum slice{.targets = {tensor.as<std::byte>() + done},
                             .term_count = size(),
                             .target_count = 1,
                             .dtype = tensor.dtype,
                             .end = bytes / size_of(tensor.dtype)};
      for (int i = 0; i < size(); ++i) slice.terms[i] = gathered + i * bytes;
      nccl_.all_gather(handles_[rank], slice.targets[0], gathered, bytes, stream);
      cuda::queue_sum(slice, stream);
    }
  }

  void watch() {
    while (!is_ending_ && !has_failed()) {
      for (int rank = 0; rank < size(); ++rank) check_health(rank);
      std::this_thread::sleep_for(100ms);
    }
    // A call that does not return is stuck on the failure, and only aborting can end it.
    // Later calls throw before they use a handle, and must not wait for the abort to do so.
    if (handles_mutex_.try_lock_for(2s)) handles_mutex_.unlock();
    for (const cuda::Nccl::Handle handle : handles_) nccl_.abort(handle);
  }

  void check_health(int rank) {
    try {
      const cuda::DeviceScope scope(rank);
      const cudaError_t status = cudaStreamQuery(cuda::native(*probes_[rank]));
      if (status != cudaErrorNotReady) cuda::check(status, "device");
      nccl_.check_health(handles_[rank]);
    } catch (const Error& error) {
      fail(std::make_exception_ptr(DeviceError(concat("rank ", rank, ": ", error.what()))));
    }
  }

  cuda::Nccl nccl_;
  std::vector<cuda::Nccl::Handle> handles_;
  std::vector<Allocation> gathered_;  ///< for each rank, if sums are ordered: a slice of every term
  std::shared_timed_mutex handles_mutex_;
  std::vector<std::shared_ptr<const Stream>> probes_;  ///< idle, but they report their GPUs' faults
  std::atomic<bool> is_ending_ = false;
  std::thread watcher_;
};

}  // namespace

std::unique_ptr<Group> make_nccl_group(int size, bool is_ordered) {
  constexpr int most = cuda::OrderedSum::most_arrays;
  require(!is_ordered || size <= most, "device: at most ", most, " GPUs can sum in order, not ",
          size);
  return std::make_unique<NcclGroup>(size, is_ordered);
}

}  // namespace octavo::device
