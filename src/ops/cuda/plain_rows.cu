// The passes that make a GEMM's operand from rows that need no scales or sums first. At the clock
// that prefill leaves, the general kernels run out of instructions before memory runs out of
// bandwidth. These know their type, and hold a row as it is stored.

#include "ops/cuda/kernels.h"
#include "ops/cuda/row_grid.cuh"
#include "ops/cuda/row_io.cuh"

namespace octavo::ops::cuda {
namespace {

/// So that even the largest block can start beside most streamed GEMMs of up to 16 tokens.
constexpr int rounding_registers = 40;

/// Blocks take the rows from last to first. The previous kernel's last writes are then read while
/// they are in L2, and so are this one's by the next.
struct MirroredRow {
  template <class Visit>
  __device__ __forceinline__ void operator()(Visit visit) const {
    visit(index);
  }

  __device__ __forceinline__ uint4* in(const TensorView& matrix) const {
    return static_cast<uint4*>(matrix.data) + index * matrix.shape[1] / Octet::size;
  }

  std::int64_t index = gridDim.x - 1 - blockIdx.x;
};

/// The largest magnitude, leaving out NaN.
template <DType Type>
__device__ __forceinline__ float peak_of(uint4 words) {
  using Pair = std::conditional_t<Type == DType::bf16, __nv_bfloat162, __half2>;
  const auto magnitudes = [](std::uint32_t word) { return __habs2(bits_as<Pair>(word)); };
  const Pair peaks = __hmax2(__hmax2(magnitudes(words.x), magnitudes(words.y)),
                             __hmax2(magnitudes(words.z), magnitudes(words.w)));
  const float2 both = unpack_pair(Type, bits_as<std::uint32_t>(peaks));
  return fmaxf(both.x, both.y);
}

template <Rounding Kind, DType Type, int Held>
__global__ void __maxnreg__(rounding_registers)
    round_rows_kernel(const __grid_constant__ TensorView x, const __grid_constant__ Operand out) {
  const RowShare<Held> share(out.elements);
  const MirroredRow row;
  uint4* const source = pinned(row.in(x));
  await_inputs();
  const HeldWords words(share, source);
  const auto values = [&](Slot slot) { return Octet::unpack(Type, words.get(slot)); };
  if constexpr (Kind == Rounding::per_row) {
    float peak = 0;
    share.for_each([&](Slot slot) { peak = fmaxf(peak, peak_of<Type>(words.get(slot))); });
    write_row_with_peak(share, out, peak, values, row);
  } else {
    write_row<Kind>(share, out, values, row);
  }
}

/// A block for each row, which holds all of it.
template <Rounding Kind, DType Type>
__global__ void __launch_bounds__(max_row_threads)
    norm_rows_kernel(const __grid_constant__ TensorView x, const float* gains, float epsilon,
                     const __grid_constant__ Operand out) {
  const RowShare<most_held> share(out.elements);
  const MirroredRow row;
  prefetch_vector(gains, out.width());
  await_inputs();
  uint4 words[most_held] = {};
  share.for_each_held([&](Slot slot) {  // past L1, which keeps the gains
    words[slot.index] = __ldcg(row.in(x) + slot.column / Octet::size);
  });
  Octet gained[most_held] = {};
  float squares = 0;
  share.for_each_held([&](Slot slot) {
    const Octet values = Octet::unpack(Type, words[slot.index]);
    const Octet own_gains = Octet::load(gains, DType::f32, slot.column);
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) {
      squares = fmaf(values[i], values[i], squares);
      gained[slot.index][i] = values[i] * own_gains[i];
    }
  });
  const float mean_square = reduce_block(squares, Sum{}) / static_cast<float>(out.width());
  const float factor = rsqrtf(mean_square + epsilon);
  share.for_each_held([&](Slot slot) {
#pragma unroll
    for (float& value : gained[slot.index].values) value *= factor;
    if (Kind != Rounding::none && out.plain.data != nullptr)
      row.in(out.plain)[slot.column / Octet::size] = gained[slot.index].pack(Type);
  });
  write_row<Kind>(
      share, out, [&](Slot slot) { return gained[slot.index % most_held]; }, row);
}

}  // namespace

void round_rows(const TensorView& x, const Operand& out, cudaStream_t stream) {
  launch_rows(out, [&](auto kind, auto held, const Launch& launch) {
    launch_early(x.dtype == DType::bf16 ? round_rows_kernel<kind.value, DType::bf16, held.value>
                                        : round_rows_kernel<kind.value, DType::f16, held.value>,
                 launch, stream, x, out);
  });
}

bool suits_norm_rows(const Operand& out) {
  return has_many_rows(out) && out.width() <= max_row_threads * most_held * Octet::size;
}

void norm_rows(const TensorView& x, const TensorView& gains, float epsilon, const Operand& out,
               cudaStream_t stream) {
  const auto threads = static_cast<int>(ceil_div(out.width(), most_held * Octet::size));
  const Launch launch{static_cast<unsigned>(out.rows()), round_up(threads, warp_size)};
  with_rounding(out.format.rounding, [&](auto kind) {
    launch_early(x.dtype == DType::bf16 ? norm_rows_kernel<kind.value, DType::bf16>
                                        : norm_rows_kernel<kind.value, DType::f16>,
                 launch, stream, x, gains.as<float>(), epsilon, out);
  });
}

}  // namespace octavo::ops::cuda
