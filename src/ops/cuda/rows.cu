// The kernels that make one pass over rows of activations.

#include <algorithm>

#include "core/integer.h"
#include "ops/cuda/block.cuh"
#include "ops/cuda/kernels.h"

namespace octavo::ops::cuda {
namespace {

constexpr int threads = 256;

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
  octet.store(matrix, dtype, index);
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

__global__ void silu_and_multiply_kernel(const void* gate_up, DType dtype, int width, void* out) {
  if (grid_column() >= width) return;
  const std::int64_t index = 2 * grid_row() * width + grid_column();
  const Octet gate = Octet::load(gate_up, dtype, index);
  Octet up = Octet::load(gate_up, dtype, index + width);
#pragma unroll
  for (int i = 0; i < Octet::size; ++i) up[i] *= __fdividef(gate[i], 1 + __expf(-gate[i]));
  up.store(out, dtype, grid_row() * width + grid_column());
}

/// A block for each row. The second loop finds the residual in L1, where the first one left it.
__global__ void __launch_bounds__(1024)
    add_and_norm_kernel(void* residual, const void* update, const float* weight, DType dtype,
                        int width, float epsilon, void* out) {
  const std::int64_t row = grid_row() * width;
  const int first = static_cast<int>(threadIdx.x) * Octet::size;
  const int stride = static_cast<int>(blockDim.x) * Octet::size;

  float squares = 0;
  for (int column = first; column < width; column += stride) {
    Octet x = Octet::load(residual, dtype, row + column);
    if (update != nullptr) {
      const Octet addend = Octet::load(update, dtype, row + column);
#pragma unroll
      for (int i = 0; i < Octet::size; ++i) x[i] += addend[i];
      x.store(residual, dtype, row + column);
      x = Octet::unpack(dtype, x.pack(dtype));
    }
#pragma unroll
    for (const float value : x.values) squares = fmaf(value, value, squares);
  }

  const float factor = rsqrtf(reduce_block(squares, Sum{}) / static_cast<float>(width) + epsilon);
  for (int column = first; column < width; column += stride) {
    Octet x = Octet::load(residual, dtype, row + column);
    const Octet gains = Octet::load(weight, DType::f32, column);
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) x[i] *= factor * gains[i];
    x.store(out, dtype, row + column);
  }
}

int width_of(const TensorView& matrix) { return static_cast<int>(matrix.shape[1]); }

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

void silu_and_multiply(const TensorView& gate_up, const TensorView& out, cudaStream_t stream) {
  silu_and_multiply_kernel<<<grid_over(out), threads, 0, stream>>>(gate_up.data, out.dtype,
                                                                   width_of(out), out.data);
}

void add_and_norm(const TensorView& residual, const TensorView& update, const TensorView& weight,
                  float epsilon, const TensorView& out, cudaStream_t stream) {
  const int block = std::min(round_up(width_of(out) / Octet::size, warp_size), 1024);
  add_and_norm_kernel<<<static_cast<unsigned>(out.shape[0]), block, 0, stream>>>(
      residual.data, update ? update.data : nullptr, weight.as<float>(), out.dtype, width_of(out),
      epsilon, out.data);
}

}  // namespace octavo::ops::cuda
