#include "ops/cuda/hopper_gemms.h"
#include "ops/cuda/lone_experts.h"
#include "ops/cuda/packed/kernels.h"
#include "ops/cuda/route.h"

namespace octavo::ops::cuda {
namespace {

[[noreturn]] void refuse() { fail<DeviceError>("ops: this Octavo was built without sm_90a"); }

}  // namespace

bool HopperGemms::are_built() { return false; }

std::unique_ptr<HopperGemms> HopperGemms::make(Device /*device*/, const Queue& /*queue*/,
                                               bool /*library_scales_blocks*/) {
  return nullptr;
}

std::unique_ptr<HopperGemms> HopperGemms::make_invariant(Device /*device*/,
                                                         const Queue& /*queue*/) {
  return nullptr;
}

bool norms_and_routes(const RoutedTokens& /*tokens*/, int /*experts*/) { return false; }

void norm_and_route(const Route& /*args*/, const TensorView& /*router*/, CUstream_st* /*stream*/) {
  refuse();
}

void forecast_and_route(const Route& /*args*/, const TensorView& /*router*/,
                        CUstream_st* /*stream*/) {
  refuse();
}

void run_lone_experts(const LoneExperts& /*args*/, CUstream_st* /*stream*/) { refuse(); }

template <DType Math>
void packed::multiply_by_wgmma(const Job& /*job*/, CUstream_st* /*stream*/) {
  refuse();
}

template void packed::multiply_by_wgmma<DType::bf16>(const Job&, CUstream_st*);
template void packed::multiply_by_wgmma<DType::f16>(const Job&, CUstream_st*);

}  // namespace octavo::ops::cuda
