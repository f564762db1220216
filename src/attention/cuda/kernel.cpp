// The table of compiled kernels, and the choice among them.

#include "attention/cuda/kernel.h"

#include <cstdlib>
#include <string_view>

#include "device/cuda/runtime.h"

namespace octavo::attention::cuda {
namespace {

#ifdef OCTAVO_SM90
constexpr bool built_for_hopper = true;
#else
constexpr bool built_for_hopper = false;
#endif

bool use_wgmma(Device device) {
  const bool possible =
      built_for_hopper &&
      device::cuda::attribute(cudaDevAttrComputeCapabilityMajor, device.index) == 9;
  const char* setting = std::getenv("OCTAVO_CUDA_ISA");
  const std::string_view asked = setting == nullptr ? "" : setting;
  if (asked.empty()) return possible;
  require(asked == "mma" || asked == "wgmma", "attention: OCTAVO_CUDA_ISA is '", asked,
          "', but it must be mma or wgmma");
  require<DeviceError>(asked == "mma" || possible, "attention: OCTAVO_CUDA_ISA asks for wgmma, ",
                       "which needs a Hopper GPU and a build for sm_90a");
  return asked == "wgmma";
}

template <DType Format>
Kernel choose_for_format(const CacheSpec& spec, [[maybe_unused]] Math math) {
  [[maybe_unused]] const bool wgmma = use_wgmma(spec.device);
  if constexpr (built_for_hopper) {
    if constexpr (Format == DType::e4m3) {
      if (wgmma && math == Math::fast) return sm90::kernel_for<Format, Math::fast>(spec.head_dim);
    }
    if (wgmma) return sm90::kernel_for<Format, Math::exact>(spec.head_dim);
  }
  return sm80::kernel_for<Format>(spec.head_dim);
}

}  // namespace

Kernel choose_kernel(const CacheSpec& spec, Math math) {
  const int multiple = 16 / size_of(spec.dtype);
  require(spec.head_dim <= 256 && spec.head_dim % multiple == 0, "attention: head_dim is ",
          spec.head_dim, ", but on a GPU a ", spec.dtype, " cache needs a multiple of ", multiple,
          " up to 256");
  switch (spec.dtype) {
    case DType::e4m3: return choose_for_format<DType::e4m3>(spec, math);
    case DType::e5m2: return choose_for_format<DType::e5m2>(spec, math);
    case DType::bf16: return choose_for_format<DType::bf16>(spec, math);
    default: return choose_for_format<DType::f16>(spec, math);
  }
}

}  // namespace octavo::attention::cuda
