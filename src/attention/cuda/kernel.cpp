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

template <DType Format, Scoring Kind>
Kernel choose_family(const CacheSpec& spec, [[maybe_unused]] Math math) {
  [[maybe_unused]] const bool wgmma = use_wgmma(spec.device);
  if constexpr (built_for_hopper) {
    if constexpr (Format == DType::e4m3 && Kind == Scoring::plain) {
      if (wgmma && math == Math::fast) {
        return sm90::kernel_for<Format, Math::fast, Kind>(spec.head_dim);
      }
    }
    if (wgmma) return sm90::kernel_for<Format, Math::exact, Kind>(spec.head_dim);
  }
  return sm80::kernel_for<Format, Kind>(spec.head_dim);
}

template <DType Format>
Kernel choose_scoring(const CacheSpec& spec, Math math, Scoring scoring) {
  return scoring == Scoring::plain ? choose_family<Format, Scoring::plain>(spec, math)
                                   : choose_family<Format, Scoring::general>(spec, math);
}

}  // namespace

Kernel choose_kernel(const CacheSpec& spec, Math math, Scoring scoring) {
  const int multiple = 16 / size_of(spec.dtype);
  require(spec.head_dim <= 256 && spec.head_dim % multiple == 0, "attention: head_dim is ",
          spec.head_dim, ", but on a GPU a ", spec.dtype, " cache needs a multiple of ", multiple,
          " up to 256");
  switch (spec.dtype) {
    case DType::e4m3: return choose_scoring<DType::e4m3>(spec, math, scoring);
    case DType::e5m2: return choose_scoring<DType::e5m2>(spec, math, scoring);
    case DType::bf16: return choose_scoring<DType::bf16>(spec, math, scoring);
    default: return choose_scoring<DType::f16>(spec, math, scoring);
  }
}

}  // namespace octavo::attention::cuda
