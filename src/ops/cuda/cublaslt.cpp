#include "ops/cuda/cublaslt.h"

#include <dlfcn.h>

#include <algorithm>
#include <string>

#include "core/check.h"
#include "device/cuda/runtime.h"

namespace octavo::ops::cuda {
namespace {

/// What NVIDIA recommends for Hopper.
constexpr std::int64_t workspace_bytes = 32 << 20;

/// The first version with block scales.
#define OCTAVO_BLOCK_SCALES_VERSION 120900

/// The library is never closed: it registers handlers that run at exit.
void* open_library() {
  const std::string name = concat("libcublasLt.so.", CUBLAS_VER_MAJOR);
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail<DeviceError>("ops: cuBLASLt cannot be opened (", dlerror(), "); ",
                      device::cuda::install_advice(), ", or use the CPU");
  }
  return library;
}

void* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  require<DeviceError>(symbol != nullptr, "ops: the installed cuBLASLt has no ", name);
  return symbol;
}

cudaDataType_t cuda_type(DType dtype) {
  if (dtype == DType::f32) return CUDA_R_32F;
  if (dtype == DType::e4m3) return CUDA_R_8F_E4M3;
  return dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

}  // namespace

struct CublasLt::Api {
  void* library = open_library();

#define OCTAVO_SYMBOL(name) reinterpret_cast<decltype(&(name))>(find_symbol(library, #name))
  decltype(&cublasLtGetStatusString) status_text = OCTAVO_SYMBOL(cublasLtGetStatusString);
  decltype(&cublasLtGetVersion) version = OCTAVO_SYMBOL(cublasLtGetVersion);
  decltype(&cublasLtCreate) create = OCTAVO_SYMBOL(cublasLtCreate);
  decltype(&cublasLtDestroy) destroy = OCTAVO_SYMBOL(cublasLtDestroy);
  decltype(&cublasLtMatmulDescCreate) create_operation = OCTAVO_SYMBOL(cublasLtMatmulDescCreate);
  decltype(&cublasLtMatmulDescDestroy) destroy_operation = OCTAVO_SYMBOL(cublasLtMatmulDescDestroy);
  decltype(&cublasLtMatmulDescSetAttribute) set_operation =
      OCTAVO_SYMBOL(cublasLtMatmulDescSetAttribute);
  decltype(&cublasLtMatrixLayoutCreate) create_layout = OCTAVO_SYMBOL(cublasLtMatrixLayoutCreate);
  decltype(&cublasLtMatrixLayoutDestroy) destroy_layout =
      OCTAVO_SYMBOL(cublasLtMatrixLayoutDestroy);
  decltype(&cublasLtMatmulPreferenceCreate) create_preference =
      OCTAVO_SYMBOL(cublasLtMatmulPreferenceCreate);
  decltype(&cublasLtMatmulPreferenceDestroy) destroy_preference =
      OCTAVO_SYMBOL(cublasLtMatmulPreferenceDestroy);
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference =
      OCTAVO_SYMBOL(cublasLtMatmulPreferenceSetAttribute);
  decltype(&cublasLtMatmulAlgoGetHeuristic) suggest = OCTAVO_SYMBOL(cublasLtMatmulAlgoGetHeuristic);
  decltype(&cublasLtMatmul) multiply = OCTAVO_SYMBOL(cublasLtMatmul);
#undef OCTAVO_SYMBOL

  void check(cublasStatus_t status) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    fail<DeviceError>("ops.linear: cuBLASLt failed: ", status_text(status));
  }

  template <class Value>
  void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
           Value value) const {
    check(set_operation(operation, attribute, static_cast<const void*>(&value), sizeof(Value)));
  }

  /// Calls one of the `create` functions, and pairs the result with its `destroy`.
  template <class Handle, class... Parameters, class Destroy, class... Arguments>
  Owned<Handle> make(cublasStatus_t (*creator)(Handle*, Parameters...), Destroy destroyer,
                     Arguments... arguments) const {
    Handle handle = nullptr;
    check(creator(&handle, arguments...));
    return {handle, destroyer};
  }
};

CublasLt::CublasLt(const device::Driver& driver)
    : api_(std::make_shared<Api>()),
      handle_(api_->make(api_->create, api_->destroy)),
      workspace_(driver, DType::i32, {workspace_bytes / 4}) {}

bool CublasLt::scales_blocks() const {
  return std::min<std::size_t>(CUBLAS_VERSION, api_->version()) >= OCTAVO_BLOCK_SCALES_VERSION;
}

CublasLt::Owned<cublasLtMatmulDesc_t> CublasLt::describe(const LibraryGemm& gemm) const {
  auto operation =
      api_->make(api_->create_operation, api_->destroy_operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  // cuBLASLt is column-major, so it is asked for outᵀ = weights × xᵀ.
  api_->set(operation.get(), CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (gemm.x.dtype == DType::e4m3 && gemm.block_scales == nullptr) {
    // The sums stay in the tensor cores, with fewer bits than FP32 but many more than x has.
    api_->set(operation.get(), CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1});
  }
#if CUBLAS_VERSION >= OCTAVO_BLOCK_SCALES_VERSION
  if (gemm.block_scales != nullptr) {
    api_->set(operation.get(), CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
              CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
    api_->set(operation.get(), CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
              CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
  }
#endif
  point_at_scales(operation.get(), gemm);
  return operation;
}

void CublasLt::point_at_scales(cublasLtMatmulDesc_t operation, const LibraryGemm& gemm) const {
  if (gemm.block_scales == nullptr) return;
  api_->set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.block_scales);
  api_->set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.group_scales);
}

CublasLt::Solution CublasLt::solve(const Problem& problem, const LibraryGemm& gemm) const {
  const auto layout = [&](DType dtype, std::int64_t inner, std::int64_t outer,
                          std::int64_t stride) {
    return api_->make(api_->create_layout, api_->destroy_layout, cuda_type(dtype), inner, outer,
                      stride);
  };
  Solution solution{
      .operation = describe(gemm),
      .weights = layout(problem.input, problem.depth, problem.columns, problem.depth),
      .x = layout(problem.input, problem.depth, problem.rows, problem.depth),
      .out = layout(problem.output, problem.columns, problem.rows, problem.out_stride),
      .algorithm = {}};

  const auto preference = api_->make(api_->create_preference, api_->destroy_preference);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    api_->check(api_->set_preference(preference.get(), attribute, &value, sizeof(value)));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_bytes});
  // A sum that is split along its depth must not be put together in 16 bits.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto pointer :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(pointer, problem.alignment);
  }

  cublasLtMatmulHeuristicResult_t suggestion{};
  int found = 0;
  api_->check(api_->suggest(handle_.get(), solution.operation.get(), solution.weights.get(),
                            solution.x.get(), solution.out.get(), solution.out.get(),
                            preference.get(), 1, &suggestion, &found));
  require<DeviceError>(found == 1, "ops.linear: cuBLASLt has no algorithm for ", problem.input, "[",
                       problem.rows, ", ", problem.depth, "] times [", problem.depth, ", ",
                       problem.columns, "]");
  solution.algorithm = suggestion.algo;
  return solution;
}

void CublasLt::multiply(const LibraryGemm& gemm, cudaStream_t stream) {
  const TensorView& x = gemm.x;
  const TensorView& weights = gemm.weights;
  const TensorView& out = gemm.out;
  std::uintptr_t addresses = 256;
  for (const void* data : {x.data, weights.data, out.data}) {
    addresses |= reinterpret_cast<std::uintptr_t>(data);
  }
  const Problem problem{.rows = x.shape[0],
                        .columns = weights.shape[0],
                        .depth = weights.shape[1],
                        .out_stride = out.strides[0],
                        .input = weights.dtype,
                        .output = out.dtype,
                        .has_blocks = gemm.block_scales != nullptr,
                        .alignment = static_cast<std::uint32_t>(addresses & -addresses)};
  auto known = solutions_.find(problem);
  if (known == solutions_.end()) {
    known = solutions_.emplace(problem, solve(problem, gemm)).first;
  }

  const Solution& solution = known->second;
  point_at_scales(solution.operation.get(), gemm);
  const float zero = 0;
  api_->check(api_->multiply(handle_.get(), solution.operation.get(), &gemm.factor, weights.data,
                             solution.weights.get(), x.data, solution.x.get(), &zero, out.data,
                             solution.out.get(), out.data, solution.out.get(), &solution.algorithm,
                             workspace_.data, workspace_bytes, stream));
}

}  // namespace octavo::ops::cuda
