// The model's persistent kernels count on every multiprocessor, so a kernel that held a few for the
// length of a copy over PCIe would hold them all up. This one moves bytes only within the device,
// across all multiprocessors, and leaves PCIe to the copy engine.

#include <algorithm>
#include <type_traits>

#include "core/integer.h"
#include "device/cuda/runtime.h"
#include "device/driver.h"
#include "device/packer.h"

namespace octavo::device {
namespace {

using cuda::check;

constexpr int threads = 256;
constexpr std::size_t bytes_per_block = std::size_t{32} << 10;
constexpr std::size_t max_blocks_per_share = 64;

struct PlaneEntry {
  std::byte* data;
  std::size_t bytes;
  std::size_t bytes_before;  ///< of one frame, in the earlier planes
};

/// They travel as a kernel's argument, so no buffer has to outlive the call.
struct Parcels {
  Parcel each[Packer::max_parcels];
};

__device__ void copy_share(uint4* __restrict__ target, const uint4* __restrict__ source,
                           std::size_t count) {
  const std::size_t stride = std::size_t{gridDim.z} * threads;
  for (std::size_t i = blockIdx.z * threads + threadIdx.x; i < count; i += stride) {
    target[i] = source[i];
  }
}

/// The grid is [parcels, planes, blocks for a parcel's share of a plane].
__global__ void __launch_bounds__(threads)
    move_parcels(const __grid_constant__ Parcels parcels, const PlaneEntry* planes,
                 std::byte* staging, bool gathers) {
  const Parcel parcel = parcels.each[blockIdx.x];
  const PlaneEntry plane = planes[blockIdx.y];
  const std::size_t bytes = plane.bytes / parcel.per_frame;
  auto* pooled = reinterpret_cast<uint4*>(plane.data + parcel.index * bytes);
  auto* staged =
      reinterpret_cast<uint4*>(staging + parcel.offset + plane.bytes_before / parcel.per_frame);
  copy_share(gathers ? staged : pooled, gathers ? pooled : staged, bytes / sizeof(uint4));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

/// Its blocks go ahead of other streams' as soon as a multiprocessor has room.
Owned<cudaStream_t> make_urgent_stream() {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "device.make_packer");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest),
        "device.make_packer");
  return {stream, cudaStreamDestroy};
}

class CudaPacker final : public Packer {
 public:
  CudaPacker(const Driver& driver, const std::vector<Plane>& planes)
      : index_(driver.device().index),
        num_planes_(static_cast<unsigned>(planes.size())),
        planes_(driver.allocate(planes.size() * sizeof(PlaneEntry))) {
    const cuda::DeviceScope scope(index_);
    stream_ = make_urgent_stream();
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "device.make_packer");
    event_.reset(event);

    std::vector<PlaneEntry> entries;
    std::size_t bytes_before = 0;
    for (const Plane& plane : planes) {
      require(plane.bytes % sizeof(uint4) == 0, "device.make_packer: a frame has ", plane.bytes,
              " bytes in a plane, which is no multiple of ", sizeof(uint4));
      entries.push_back({plane.data, plane.bytes, bytes_before});
      bytes_before += plane.bytes;
      widest_ = std::max(widest_, plane.bytes);
    }
    driver.copy(planes_.get(), entries.data(), entries.size() * sizeof(PlaneEntry), stream());
    driver.synchronize(stream());
    // To load the kernel later would wait for the running step.
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, move_parcels), "device: loading a kernel");
  }

  ~CudaPacker() override {
    try {
      const cuda::DeviceScope scope(index_);
      event_.reset();
      stream_.reset();
    } catch (const Error&) {  // the GPU or the runtime has gone
    }
  }

  Stream stream() const override { return {stream_.get()}; }

  void wait_for(Stream other) override {
    const cuda::DeviceScope scope(index_);
    check(cudaEventRecord(event_.get(), cuda::native(other)), "device.wait_for");
    check(cudaStreamWaitEvent(stream_.get(), event_.get()), "device.wait_for");
  }

  void gather(std::span<const Parcel> parcels, std::byte* staging) override {
    move(parcels, staging, /*gathers=*/true);
  }

  void scatter(std::span<const Parcel> parcels, std::byte* staging) override {
    move(parcels, staging, /*gathers=*/false);
  }

 private:
  void move(std::span<const Parcel> parcels, std::byte* staging, bool gathers) const {
    Parcels argument;
    std::ranges::copy(parcels, argument.each);
    const int fewest = std::ranges::min(parcels, {}, &Parcel::per_frame).per_frame;
    const std::size_t blocks =
        std::min(ceil_div(widest_ / fewest, bytes_per_block), max_blocks_per_share);
    const dim3 grid(static_cast<unsigned>(parcels.size()), num_planes_,
                    static_cast<unsigned>(blocks));
    const cuda::DeviceScope scope(index_);
    move_parcels<<<grid, threads, 0, stream_.get()>>>(
        argument, static_cast<const PlaneEntry*>(planes_.get()), staging, gathers);
    check(cudaGetLastError(), "device.move_parcels");
  }

  int index_;
  unsigned num_planes_;
  std::size_t widest_ = 0;  ///< the most bytes of a frame in one plane
  Allocation planes_;       ///< a `PlaneEntry` for each
  Owned<cudaStream_t> stream_{nullptr, cudaStreamDestroy};
  Owned<cudaEvent_t> event_{nullptr, cudaEventDestroy};
};

}  // namespace

std::unique_ptr<Packer> make_cuda_packer(int index, const std::vector<Plane>& planes) {
  return std::make_unique<CudaPacker>(*open_cuda(index), planes);
}

}  // namespace octavo::device
