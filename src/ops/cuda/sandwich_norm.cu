// The norm after one block, the residual's sum and the norm before the next block, in one kernel.

#include "ops/cuda/kernels.h"
#include "ops/cuda/quick_norm.cuh"
#include "ops/cuda/row_grid.cuh"
#include "ops/cuda/row_io.cuh"

namespace octavo::ops::cuda {
namespace {

constexpr int most_threads = 768;  ///< that a multiprocessor has registers for
static_assert(most_threads * quick_norm_registers <= 64 << 10);

/// For the whole block, whose octets are a row: `x` becomes its RMS norm × `gains`.
__device__ __forceinline__ void normalize(const Norm& norm, const Octet& gains, Octet& x) {
  float squares = 0;
#pragma unroll
  for (const float value : x.values) squares = fmaf(value, value, squares);
  const float mean_square =
      __fdividef(reduce_block(squares, Sum{}), static_cast<float>(norm.residual.shape[1]));
  const float scale = rsqrtf(mean_square + norm.epsilon);
#pragma unroll
  for (int i = 0; i < Octet::size; ++i) x[i] *= scale * gains[i];
}

/// A block for each row, and a thread for each octet.
template <Rounding Kind, DType Type, template <DType> class Update>
__global__ void __maxnreg__(quick_norm_registers)
    sandwich_norm_kernel(const __grid_constant__ Norm norm, const __grid_constant__ Operand out) {
  const auto column = static_cast<int>(threadIdx.x) * Octet::size;
  const OctetPlace place{grid_row(), column, column < out.width()};
  const auto own = [&](const TensorView& vector) {
    return place.exists ? static_cast<const float*>(vector.data) : nullptr;
  };
  const Update<Type> pending(norm.update, place);
  uint4* residual = place.in(norm.residual);
  const Octet update_gains = load_or(own(norm.update_gains), column, 0);
  if (own(norm.gains) != nullptr) prefetch_to_l1(own(norm.gains) + column);  // registers are short
  await_inputs();

  const uint4 before = load_if_any(residual);
  Octet update = pending.load();
  normalize(norm, update_gains, update);
  const Octet gains = load_or(own(norm.gains), column, 0);
  Octet x = Octet::unpack(Type, before);
#pragma unroll
  for (int i = 0; i < Octet::size; ++i)
    x[i] = fmaf(norm.factor, update[i], norm.residual_factor * x[i]);
  const uint4 sum = x.pack(Type);
  if (residual != nullptr) *residual = sum;
  x = Octet::unpack(Type, sum);
  if (norm.gains.data != nullptr) normalize(norm, gains, x);
  write_row<Kind>(RowShare<1>(out.elements), out, [&](Slot) { return x; });
  keep_plain<Kind>(out, column, x);
}

template <Rounding Kind, DType Type>
auto kernel_for(const Result& update) {
  return update.mixture.outputs != nullptr ? sandwich_norm_kernel<Kind, Type, PendingMixture>
                                           : sandwich_norm_kernel<Kind, Type, PendingResult>;
}

}  // namespace

bool suits_sandwich_norm(const Norm& args) {
  const Result& update = args.update;
  const bool is_readable =
      update.mixture.outputs == nullptr ||
      (update.is_blank && update.mixture.top_k <= PendingMixture<DType::bf16>::most_choices);
  return args.update_gains && is_readable && update.bias == nullptr &&
         args.residual.shape[1] <= most_threads * Octet::size;
}

void sandwich_norm(const Norm& args, const Operand& out, cudaStream_t stream) {
  with_rounding(out.format.rounding, [&](auto kind) {
    launch_early(args.residual.dtype == DType::bf16
                     ? kernel_for<kind.value, DType::bf16>(args.update)
                     : kernel_for<kind.value, DType::f16>(args.update),
                 thread_for_each_octet(out), stream, args, out);
  });
}

}  // namespace octavo::ops::cuda
