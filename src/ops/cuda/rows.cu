// The kernels that make one pass over rows of activations.

#include <algorithm>
#include <type_traits>

#include "core/integer.h"
#include "ops/cuda/kernels.h"
#include "ops/cuda/overlap.cuh"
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

template <Rounding Kind>
__global__ void __launch_bounds__(max_threads)
    convert_rows_kernel(const __grid_constant__ Result x, const __grid_constant__ Operand out) {
  await_inputs();
  RowWriter(out).write<Kind>(RowReader(x, grid_row()));
}

template <Rounding Kind>
__global__ void __launch_bounds__(max_threads)
    silu_and_multiply_kernel(const __grid_constant__ Result gate_up,
                             const __grid_constant__ Operand out) {
  prefetch_vector(gate_up.column_scales, gate_up.shape[1]);
  await_inputs();
  const RowReader read(gate_up, grid_row());
  RowWriter(out).write<Kind>([&](int column) {
    const Octet gate = read(column);
    Octet up = read(column + static_cast<int>(out.shape[1]));
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) up[i] *= __fdividef(gate[i], 1 + __expf(-gate[i]));
    return up;
  });
}

/// A block for each row. The writer finds the residual in L1, where the first loop left it.
template <Rounding Kind>
__global__ void __launch_bounds__(max_threads)
    add_and_norm_kernel(void* residual, DType dtype, const __grid_constant__ Result update,
                        const float* weight, float epsilon, const __grid_constant__ Operand out) {
  const auto width = static_cast<int>(out.shape[1]);
  const std::int64_t row = grid_row() * width;
  const int first = static_cast<int>(threadIdx.x) * Octet::size;
  const int stride = static_cast<int>(blockDim.x) * Octet::size;
  prefetch_vector(update.column_scales, width);
  prefetch_vector(weight, width);
  await_inputs();
  const RowReader read_update(update, grid_row());

  float squares = 0;
  for (int column = first; column < width; column += stride) {
    Octet x = Octet::load(residual, dtype, row + column);
    if (update.data != nullptr) {
      const Octet addend = read_update(column);
#pragma unroll
      for (int i = 0; i < Octet::size; ++i) x[i] += addend[i];
      x.store(residual, dtype, row + column);
      x = Octet::unpack(dtype, x.pack(dtype));
    }
#pragma unroll
    for (const float value : x.values) squares = fmaf(value, value, squares);
  }

  const float factor = rsqrtf(reduce_block(squares, Sum{}) / static_cast<float>(width) + epsilon);
  RowWriter(out).write<Kind>([&](int column) {
    Octet x = Octet::load(residual, dtype, row + column);
    const Octet gains = Octet::load(weight, DType::f32, column);
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) x[i] *= factor * gains[i];
    return x;
  });
}

int width_of(const TensorView& matrix) { return static_cast<int>(matrix.shape[1]); }

/// Few rows want the most threads on each; many want small blocks, so that several share a
/// multiprocessor and one's loads hide another's barriers.
Launch block_for_each_row(const Operand& out) {
  const bool are_many = out.shape[0] > 128 && out.rounding != Rounding::none;
  const int wanted = ceil_div(width_of(out) / Octet::size, are_many ? RowWriter::held_octets : 1);
  return {static_cast<unsigned>(out.shape[0]), std::min(round_up(wanted, warp_size), max_threads)};
}

/// For a kernel whose columns have nothing but their rounding in common.
Launch launch_over(const Operand& out) {
  if (out.rounding == Rounding::per_row) return block_for_each_row(out);
  return {grid_over(out), threads};
}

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
  gather_rows_kernel<<<grid_over(out), threads, 0, stream>>>(x.as<uint4>(), rows.as<std::int32_t>(),
                                                             width_of(out), out.as<uint4>());
}

void widen_weights(const TensorView& codes, const float* scales, std::int64_t group_stride,
                   const TensorView& out, cudaStream_t stream) {
  widen_weights_kernel<<<grid_over(out), threads, 0, stream>>>(
      codes.as<uint2>(), scales, group_stride, width_of(out), out.data, out.dtype);
}

void convert_rows(const Result& x, const Operand& out, cudaStream_t stream) {
  const Launch launch = launch_over(out);
  with_rounding(out.rounding, [&](auto kind) {
    launch_early(convert_rows_kernel<kind.value>, launch, stream, x, out);
  });
}

void silu_and_multiply(const Result& gate_up, const Operand& out, cudaStream_t stream) {
  const Launch launch = launch_over(out);
  with_rounding(out.rounding, [&](auto kind) {
    launch_early(silu_and_multiply_kernel<kind.value>, launch, stream, gate_up, out);
  });
}

void add_and_norm(const TensorView& residual, const Result& update, const TensorView& weight,
                  float epsilon, const Operand& out, cudaStream_t stream) {
  const Launch launch = block_for_each_row(out);
  with_rounding(out.rounding, [&](auto kind) {
    launch_early(add_and_norm_kernel<kind.value>, launch, stream, residual.data, residual.dtype,
                 update, weight.as<float>(), epsilon, out);
  });
}

}  // namespace octavo::ops::cuda
