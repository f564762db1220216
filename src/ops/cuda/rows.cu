// The kernels that make one pass over rows of activations.

#include <algorithm>
#include <type_traits>

#include "core/integer.h"
#include "ops/cuda/kernels.h"
#include "device/cuda/early_start.cuh"
#include "ops/cuda/row_io.cuh"

namespace octavo::ops::cuda {
namespace {

constexpr int threads = 256;
constexpr int max_threads = 1024;

/// A block for each row (x) and each `threads` octets of it (y).
dim3 grid_over(const TensorView& matrix) {
  return {static_cast<unsigned>(matrix.shape[0]),
          static_cast<unsigned>(ceil_div(matrix.shape[1], threads * Octet::size))};
}

__device__ __forceinline__ std::int64_t grid_row() { return blockIdx.x; }
__device__ __forceinline__ int grid_column() {
  return static_cast<int>(blockIdx.y * threads + threadIdx.x) * Octet::size;
}

__global__ void fill_random_kernel(void* matrix, DType dtype, int width, float deviation,
                                   std::uint64_t seed) {
  if (grid_column() >= width) return;
  const std::int64_t index = grid_row() * width + grid_column();
  Octet octet;
#pragma unroll
  for (int i = 0; i < Octet::size; ++i) octet[i] = deviation * random_bell(seed, index + i);
  dtype == DType::e4m3 ? octet.store_e4m3(matrix, index) : octet.store(matrix, dtype, index);
}

__global__ void fill_placeholders_kernel(std::int32_t* tokens, int count, const Sample* previous) {
  const auto i = static_cast<int>(blockIdx.x * threads + threadIdx.x);
  if (i < count) tokens[i] = resolve_placeholder(tokens[i], previous);
}

__global__ void gather_rows_kernel(const uint4* x, const std::int32_t* rows, int width,
                                   uint4* out) {
  await_inputs();
  if (grid_column() >= width) return;
  const std::int64_t source = rows[grid_row()];
  out[(grid_row() * width + grid_column()) / Octet::size] =
      x[(source * width + grid_column()) / Octet::size];
}

__global__ void widen_weights_kernel(const uint2* codes, const float* scales,
                                     std::int64_t group_stride, int width, void* out, DType dtype) {
  if (grid_column() >= width) return;
  const std::int64_t index = grid_row() * width + grid_column();
  const float scale = scales[grid_column() / group_columns * group_stride + grid_row()];
  const uint2 words = codes[index / Octet::size];
  Octet octet;
#pragma unroll
  for (int i = 0; i < Octet::size; i += 2) {
    const std::uint32_t pair = widen_pair<DType::f16>(i < 4 ? words.x : words.y, i / 2 % 2);
    const float2 values = device::cuda::unpack_pair(DType::f16, pair);
    octet[i] = 256 * values.x * scale;
    octet[i + 1] = 256 * values.y * scale;
  }
  octet.store(out, dtype, index);
}

template <Rounding Kind, int Held>
__global__ void __launch_bounds__(max_threads)
    convert_rows_kernel(const __grid_constant__ Result x, const __grid_constant__ Operand out) {
  const RowShare<Held> share(out);
  await_inputs();
  write_row<Kind>(share, out, read_row(share, RowReader(x)));
}

template <Rounding Kind, int Held>
__global__ void __launch_bounds__(max_threads)
    silu_and_multiply_kernel(const __grid_constant__ Result gate_up,
                             const __grid_constant__ Operand out) {
  const RowShare<Held> share(out);
  prefetch_vector(gate_up.column_scales, gate_up.shape[1]);
  await_inputs();
  const auto gates = read_row(share, RowReader(gate_up));
  const auto ups = read_row(share, RowReader(gate_up, static_cast<int>(out.shape[1])));
  write_row<Kind>(share, out, [&](Slot slot) {
    const Octet gate = gates(slot);
    Octet up = ups(slot);
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) up[i] *= __fdividef(gate[i], 1 + __expf(-gate[i]));
    return up;
  });
}

/// A block for each row.
template <Rounding Kind, int Held>
__global__ void __launch_bounds__(max_threads)
    add_and_norm_kernel(uint4* residual, DType dtype, const __grid_constant__ Result update,
                        const float* weight, float epsilon, const __grid_constant__ Operand out) {
  const RowShare<Held> share(out);
  const auto width = static_cast<int>(out.shape[1]);
  const auto gains_at = [&](Slot slot) { return Octet::load(weight, DType::f32, slot.column); };
  Octet only_gains;
  if constexpr (Held == 1) {
    share.for_each([&](Slot slot) { only_gains = gains_at(slot); });
  } else {
    prefetch_vector(weight, width);
  }
  prefetch_vector(update.column_scales, width);
  await_inputs();
  HeldWords sums(share, residual + grid_row() * width / Octet::size);
  const auto addends = read_row(share, RowReader(update));

  float squares = 0;
  share.for_each([&](Slot slot) {
    Octet x = Octet::unpack(dtype, sums.get(slot));
    if (update.data != nullptr) {
      const Octet addend = addends(slot);
#pragma unroll
      for (int i = 0; i < Octet::size; ++i) x[i] += addend[i];
      sums.set(slot, x.pack(dtype));
      x = Octet::unpack(dtype, x.pack(dtype));
    }
#pragma unroll
    for (const float value : x.values) squares = fmaf(value, value, squares);
  });

  const float factor = rsqrtf(reduce_block(squares, Sum{}) / static_cast<float>(width) + epsilon);
  write_row<Kind>(share, out, [&](Slot slot) {
    Octet x = Octet::unpack(dtype, sums.get(slot));
    const Octet gains = Held == 1 ? only_gains : gains_at(slot);
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) x[i] *= factor * gains[i];
    return x;
  });
}

int width_of(const TensorView& matrix) { return static_cast<int>(matrix.shape[1]); }

/// Calls `function` with `rounding` as a constant.
template <class Function>
void with_rounding(Rounding rounding, Function function) {
  using enum Rounding;
  switch (rounding) {
    case none: return function(std::integral_constant<Rounding, none>{});
    case fixed: return function(std::integral_constant<Rounding, fixed>{});
    case per_row: return function(std::integral_constant<Rounding, per_row>{});
    case per_group: return function(std::integral_constant<Rounding, per_group>{});
  }
}

/// Calls `start(rounding, held, launch)` with a kernel's constants and its grid. Few rows want the
/// most threads on each; many want small blocks, so that several share a multiprocessor and one's
/// loads hide another's barriers.
template <class Start>
void launch_rows(const Operand& out, bool needs_whole_rows, Start start) {
  constexpr int most_held = 4;
  const auto rows = static_cast<unsigned>(out.shape[0]);
  const int octets = width_of(out) / Octet::size;
  const int block = round_up(ceil_div(octets, rows > 128 ? most_held : 1), warp_size);
  with_rounding(out.rounding, [&](auto kind) {
    if (!needs_whole_rows && kind != Rounding::per_row) {
      start(kind, std::integral_constant<int, 1>{}, Launch{grid_over(out), threads});
    } else if (octets <= block && block <= max_threads) {
      start(kind, std::integral_constant<int, 1>{}, Launch{rows, block});
    } else {
      start(kind, std::integral_constant<int, most_held>{},
            Launch{rows, std::min(block, max_threads)});
    }
  });
}

}  // namespace

void fill_random(const TensorView& matrix, float deviation, std::uint64_t seed,
                 cudaStream_t stream) {
  fill_random_kernel<<<grid_over(matrix), threads, 0, stream>>>(matrix.data, matrix.dtype,
                                                                width_of(matrix), deviation, seed);
}

void fill_placeholders(const TensorView& tokens, const Sample* previous, cudaStream_t stream) {
  const auto count = static_cast<int>(tokens.shape[0]);
  fill_placeholders_kernel<<<ceil_div(count, threads), threads, 0, stream>>>(
      tokens.as<std::int32_t>(), count, previous);
}

void gather_rows(const TensorView& x, const TensorView& rows, const TensorView& out,
                 cudaStream_t stream) {
  launch_early(gather_rows_kernel, {grid_over(out), threads}, stream, x.as<uint4>(),
               rows.as<std::int32_t>(), width_of(out), out.as<uint4>());
}

void widen_weights(const TensorView& codes, const float* scales, std::int64_t group_stride,
                   const TensorView& out, cudaStream_t stream) {
  widen_weights_kernel<<<grid_over(out), threads, 0, stream>>>(
      codes.as<uint2>(), scales, group_stride, width_of(out), out.data, out.dtype);
}

void convert_rows(const Result& x, const Operand& out, cudaStream_t stream) {
  launch_rows(out, false, [&](auto kind, auto held, Launch launch) {
    launch_early(convert_rows_kernel<kind.value, held.value>, launch, stream, x, out);
  });
}

void silu_and_multiply(const Result& gate_up, const Operand& out, cudaStream_t stream) {
  launch_rows(out, false, [&](auto kind, auto held, Launch launch) {
    launch_early(silu_and_multiply_kernel<kind.value, held.value>, launch, stream, gate_up, out);
  });
}

void add_and_norm(const TensorView& residual, const Result& update, const TensorView& weight,
                  float epsilon, const Operand& out, cudaStream_t stream) {
  launch_rows(out, true, [&](auto kind, auto held, Launch launch) {
    launch_early(add_and_norm_kernel<kind.value, held.value>, launch, stream, residual.as<uint4>(),
                 residual.dtype, update, weight.as<float>(), epsilon, out);
  });
}

}  // namespace octavo::ops::cuda
