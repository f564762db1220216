#include "device/driver.h"

#include <algorithm>
#include <type_traits>

#include "device/cuda/runtime.h"

namespace octavo::device {
namespace {

using cuda::check;
using cuda::DeviceScope;
using cuda::native;

/// A deleter that calls `destroy` on the right GPU.
template <class Destroy>
auto deleter_on(int index, Destroy destroy) {
  return [index, destroy](auto* handle) {
    try {
      const DeviceScope scope(index);
      destroy(handle);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the GPU or the runtime has gone
    }
  };
}

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(int index) : index_(index) {
    const DeviceScope scope(index_);
    check(cudaEventCreate(&event_), "device.make_event");
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override { deleter_on(index_, cudaEventDestroy)(event_); }

  void record(Stream stream) override {
    const DeviceScope scope(index_);
    check(cudaEventRecord(event_, native(stream)), "device.record");
  }

  void wait() override {
    const DeviceScope scope(index_);
    check(cudaEventSynchronize(event_), "device.wait");
  }

  bool has_passed() const override {
    const DeviceScope scope(index_);
    const cudaError_t status = cudaEventQuery(event_);
    if (status != cudaErrorNotReady) check(status, "device.has_passed");
    return status == cudaSuccess;
  }

  double seconds_since(const Event& start) const override {
    const DeviceScope scope(index_);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, dynamic_cast<const CudaEvent&>(start).event_, event_),
          "device.seconds_since");
    return milliseconds * 1e-3;
  }

 private:
  int index_;
  cudaEvent_t event_ = nullptr;
};

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int index) : index_(index) {}

  Device device() const override { return Device::cuda(index_); }

  std::string name() const override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index_), "device.name");
    return properties.name;
  }

  MemoryInfo memory() const override {
    const DeviceScope scope(index_);
    MemoryInfo info;
    check(cudaMemGetInfo(&info.free, &info.total), "device.memory");
    return info;
  }

  Allocation allocate(std::size_t bytes) const override {
    const DeviceScope scope(index_);
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, std::max<std::size_t>(bytes, 1));
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      fail<OutOfMemory>("device.allocate: ", device(), " has ", memory().free >> 20,
                        " MiB free, too little for ", bytes >> 20, " MiB");
    }
    check(status, "device.allocate");
    return {data, deleter_on(index_, cudaFree)};
  }

  Allocation allocate_pinned(std::size_t bytes) const override {
    const DeviceScope scope(index_);
    void* data = nullptr;
    check(cudaMallocHost(&data, std::max<std::size_t>(bytes, 1)), "device.allocate_pinned");
    return {data, deleter_on(index_, cudaFreeHost)};
  }

  void copy(void* target, const void* source, std::size_t bytes, Stream stream) const override {
    if (bytes == 0) return;
    const DeviceScope scope(index_);
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, native(stream)), "device.copy");
  }

  void fill(void* target, int byte, std::size_t bytes, Stream stream) const override {
    if (bytes == 0) return;
    const DeviceScope scope(index_);
    check(cudaMemsetAsync(target, byte, bytes, native(stream)), "device.fill");
  }

  std::shared_ptr<const Stream> make_stream() const override {
    const DeviceScope scope(index_);
    cudaStream_t handle = nullptr;
    check(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking), "device.make_stream");
    return {new Stream{handle}, [index = index_](const Stream* stream) {
              deleter_on(index, cudaStreamDestroy)(native(*stream));
              delete stream;
            }};
  }

  std::unique_ptr<Event> make_event() const override { return std::make_unique<CudaEvent>(index_); }

  void synchronize(Stream stream) const override {
    const DeviceScope scope(index_);
    check(cudaStreamSynchronize(native(stream)), "device.synchronize");
  }

  Graph capture(Stream stream, std::function<void()> work) const override {
    const DeviceScope scope(index_);
    check(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeThreadLocal),
          "device.capture");
    cudaGraph_t recorded = nullptr;
    try {
      work();
    } catch (...) {
      if (cudaStreamEndCapture(native(stream), &recorded) == cudaSuccess)
        cudaGraphDestroy(recorded);
      cudaGetLastError();
      throw;
    }
    check(cudaStreamEndCapture(native(stream), &recorded), "device.capture");
    cudaGraphExec_t executable = nullptr;
    const cudaError_t status = cudaGraphInstantiate(&executable, recorded, 0);
    cudaGraphDestroy(recorded);
    check(status, "device.capture");

    using Executable = std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>>;
    const Executable graph(executable, deleter_on(index_, cudaGraphExecDestroy));
    return [index = index_, graph](Stream target) {
      const DeviceScope replay_scope(index);
      check(cudaGraphLaunch(graph.get(), native(target)), "device.replay");
    };
  }

  bool is_capturing(Stream stream) const override {
    const DeviceScope scope(index_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(native(stream), &status), "device.is_capturing");
    return status != cudaStreamCaptureStatusNone;
  }

 private:
  int index_;
};

/// CUDA's 13000 is "13.0".
std::string version_text(int version) { return concat(version / 1000, '.', version % 1000 / 10); }

}  // namespace

bool built_with_cuda() { return true; }

int cuda_device_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  cudaGetLastError();
  int driver_version = 0;  // stays 0 where no driver is installed
  cudaDriverGetVersion(&driver_version);
  if (driver_version == 0 || status == cudaErrorNoDevice || status == cudaErrorStubLibrary)
    return 0;
  require<DeviceError>(status != cudaErrorInsufficientDriver, "device: the NVIDIA driver supports ",
                       "CUDA ", version_text(driver_version), ", but this Octavo was built for ",
                       version_text(CUDART_VERSION), "; update the driver, or use the CPU");
  fail<DeviceError>("device: the GPU cannot be used (", cudaGetErrorString(status),
                    "); check nvidia-smi, or use the CPU");
}

std::shared_ptr<const Driver> open_cuda(int index) {
  const int count = cuda_device_count();
  require<DeviceError>(count > 0, "device: no NVIDIA GPU with a driver was found; use the CPU");
  require<DeviceError>(index >= 0 && index < count, "device: there is no cuda:", index, " among ",
                       count, " visible GPUs");
  auto driver = std::make_shared<CudaDriver>(index);
  const int major = cuda::attribute(cudaDevAttrComputeCapabilityMajor, index);
  if (major < 8) {
    fail<DeviceError>("device: ", driver->name(), " has compute capability ", major, ".",
                      cuda::attribute(cudaDevAttrComputeCapabilityMinor, index),
                      ", and Octavo needs 8.0 (Ampere) or later; use the CPU");
  }
  return driver;
}

}  // namespace octavo::device
