// The table of compiled kernels, the choice among them, and their loading.

#include "attention/cuda/kernel.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "attention/cuda/sm80/budget.h"
#include "device/cuda/runtime.h"

namespace octavo::attention::cuda {
namespace {

#ifdef OCTAVO_SM90
constexpr bool built_for_hopper = true;
#else
constexpr bool built_for_hopper = false;
#endif

enum class Isa : std::uint8_t {
  wgmma,
  mma,
  mma_100k,  ///< as on a GPU with 100 KiB of shared memory a multiprocessor
};

Isa choose_isa(const CacheSpec& spec) {
  const bool hopper =
      built_for_hopper && attribute(cudaDevAttrComputeCapabilityMajor, spec.device.index) == 9;
  const char* setting = std::getenv("OCTAVO_CUDA_ISA");
  const std::string_view asked = setting == nullptr ? "" : setting;
  const bool fits_wgmma = spec.head_dim <= sm90::max_head_dim;
  if (asked.empty()) return hopper && fits_wgmma ? Isa::wgmma : Isa::mma;
  if (asked == "mma") return Isa::mma;
  if (asked == "mma-100k") return Isa::mma_100k;
  require(asked == "wgmma", "attention: OCTAVO_CUDA_ISA is '", asked,
          "', but it must be mma, mma-100k or wgmma");
  require(fits_wgmma, "attention: head_dim is ", spec.head_dim,
          ", but OCTAVO_CUDA_ISA asks for wgmma, which takes at most ", sm90::max_head_dim);
  require<DeviceError>(hopper, "attention: OCTAVO_CUDA_ISA asks for wgmma, ",
                       "which needs a Hopper GPU and a build for sm_90a");
  return Isa::wgmma;
}

std::size_t multiprocessor_bytes(Device device) {
  return attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device.index);
}

/// Loads the kernel onto the current device, and returns how many blocks fit a multiprocessor.
int load(const Kernel& kernel) {
  cudaFuncAttributes loaded{};
  check(cudaFuncGetAttributes(&loaded, kernel.entry), "attention: loading the kernel");
  // The limit is only ever raised, since another `Attention` may launch the same code with more.
  const int bytes =
      std::max(static_cast<int>(kernel.shared_bytes), loaded.maxDynamicSharedSizeBytes);
  check(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "attention: loading the kernel");
  int blocks = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel.entry, kernel.threads,
                                                      kernel.shared_bytes),
        "attention: sizing the grid");
  require<DeviceError>(blocks > 0, "attention: the kernel does not fit this GPU's multiprocessors");
  return blocks;
}

/// Where a larger GPU has room for more blocks than the small one, each asks for memory that it
/// will not use. Nowhere else, since a sanitizer cannot see a stray access to that memory.
Kernel as_on_small_gpu(Kernel kernel, Device device) {
  kernel.family = "mma.sync in 100 KiB";
  if (load(kernel) > kernel.blocks) {
    kernel.shared_bytes = multiprocessor_bytes(device) / (kernel.blocks + 1);
  }
  return kernel;
}

template <DType Format, Scoring Kind>
Kernel choose_family(const CacheSpec& spec, [[maybe_unused]] Math math) {
  const Isa isa = choose_isa(spec);
  if constexpr (built_for_hopper) {
    if constexpr (Format == DType::e4m3 && Kind == Scoring::plain) {
      if (isa == Isa::wgmma && math == Math::fast) {
        return sm90::kernel_for<Format, Math::fast, Kind>(spec.head_dim);
      }
    }
    if (isa == Isa::wgmma) return sm90::kernel_for<Format, Math::exact, Kind>(spec.head_dim);
  }
  if (isa == Isa::mma_100k) {
    return as_on_small_gpu(
        sm80::kernel_for<Format, Kind>(spec.head_dim, sm80::small_multiprocessor_bytes),
        spec.device);
  }
  return sm80::kernel_for<Format, Kind>(spec.head_dim, multiprocessor_bytes(spec.device));
}

template <DType Format>
Kernel choose_scoring(const CacheSpec& spec, Math math, Scoring scoring) {
  return scoring == Scoring::plain ? choose_family<Format, Scoring::plain>(spec, math)
                                   : choose_family<Format, Scoring::general>(spec, math);
}

Kernel choose_format(const CacheSpec& spec, Math math, Scoring scoring) {
  switch (spec.dtype) {
    case DType::e4m3: return choose_scoring<DType::e4m3>(spec, math, scoring);
    case DType::e5m2: return choose_scoring<DType::e5m2>(spec, math, scoring);
    case DType::bf16: return choose_scoring<DType::bf16>(spec, math, scoring);
    default: return choose_scoring<DType::f16>(spec, math, scoring);
  }
}

}  // namespace

Kernel choose_kernel(const CacheSpec& spec, Math math, Scoring scoring) {
  const int multiple = 16 / size_of(spec.dtype);
  require(spec.head_dim <= sm80::max_head_dim && spec.head_dim % multiple == 0,
          "attention: head_dim is ", spec.head_dim, ", but on a GPU a ", spec.dtype,
          " cache needs a multiple of ", multiple, " up to ", sm80::max_head_dim);
  const DeviceScope scope(spec.device.index);
  Kernel kernel = choose_format(spec, math, scoring);
  kernel.blocks = std::min(kernel.blocks, load(kernel));
  return kernel;
}

}  // namespace octavo::attention::cuda
