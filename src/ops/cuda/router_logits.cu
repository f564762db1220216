// A router's logits for few tokens. The matrix is small and the step waits for the result, so each
// warp holds its first columns of weights in registers before the tokens arrive.

#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "ops/cuda/block.cuh"
#include "ops/cuda/route.h"

namespace octavo::ops::cuda {
namespace {

constexpr int warps = 16;
constexpr int block_experts = 16;
constexpr int block_tokens = 8;
/// Each lane loads this many octets of a row in a round. A sum does not care about the order of its
/// columns, so they serve as `mma.sync`'s fragments as they are.
constexpr int octets = 4;
constexpr int warp_columns = 4 * octets * Octet::size;

struct RowPart {
  Fragment words[octets];

  /// Rows and columns outside the matrix are zeros.
  __device__ __forceinline__ static RowPart load(const TensorView& matrix, int row,
                                                 int first_column) {
    const auto width = static_cast<int>(matrix.shape[1]);
    RowPart part = {};
#pragma unroll
    for (int i = 0; i < octets; ++i) {
      const int column = first_column + (4 * i + lane_index() % 4) * Octet::size;
      if (row >= matrix.shape[0] || column >= width) continue;
      const uint4 words = static_cast<const uint4*>(
          matrix.data)[(std::int64_t{row} * width + column) / Octet::size];
      part.words[i] = {{words.x, words.y, words.z, words.w}};
    }
    return part;
  }
};

/// A block for each run of tokens (x) and of experts (y). Its warps share out the columns.
template <DType Math>
__global__ void __launch_bounds__(warps* warp_size)
    router_logits_kernel(const __grid_constant__ TensorView x,
                         const __grid_constant__ TensorView router, float* logits, int* totals) {
  __shared__ float parts[warps][block_tokens][block_experts];
  const auto warp = static_cast<int>(threadIdx.x / warp_size);
  const int row = lane_index() / 4;
  const auto first_token = static_cast<int>(blockIdx.x * block_tokens);
  const auto first_expert = static_cast<int>(blockIdx.y * block_experts);
  int column = warp * warp_columns;
  RowPart top = RowPart::load(router, first_expert + row, column);
  RowPart bottom = RowPart::load(router, first_expert + row + 8, column);
  await_inputs();
  if (blockIdx.x == 0 && threadIdx.x < block_experts &&
      first_expert + threadIdx.x < router.shape[0])
    totals[first_expert + threadIdx.x] = 0;

  float sums[4] = {};
  while (true) {
    const RowPart token = RowPart::load(x, first_token + row, column);
#pragma unroll
    for (int step = 0; step < 2 * octets; ++step) {
      const int i = step / 2;
      const int word = step % 2 * 2;
      multiply_add<Math>({{top.words[i][word], bottom.words[i][word], top.words[i][word + 1],
                           bottom.words[i][word + 1]}},
                         token.words[i][word], token.words[i][word + 1], sums[0], sums[1], sums[2],
                         sums[3]);
    }
    column += warps * warp_columns;
    if (column >= x.shape[1]) break;
    top = RowPart::load(router, first_expert + row, column);
    bottom = RowPart::load(router, first_expert + row + 8, column);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) parts[warp][lane_index() % 4 * 2 + i % 2][row + i / 2 * 8] = sums[i];
  __syncthreads();  // every warp's part is written

  const auto token = static_cast<int>(threadIdx.x / block_experts);
  const auto expert = static_cast<int>(threadIdx.x % block_experts);
  if (token >= block_tokens || first_token + token >= x.shape[0] ||
      first_expert + expert >= router.shape[0])
    return;
  float sum = 0;
#pragma unroll
  for (const auto& part : parts) sum += part[token][expert];
  logits[(first_token + token) * router.shape[0] + first_expert + expert] = sum;
}

}  // namespace

void find_router_logits(const TensorView& x, const TensorView& router, const TensorView& logits,
                        int* totals, cudaStream_t stream) {
  const dim3 grid(static_cast<unsigned>(ceil_div(x.shape[0], block_tokens)),
                  static_cast<unsigned>(ceil_div(router.shape[0], block_experts)));
  launch_early(
      x.dtype == DType::bf16 ? router_logits_kernel<DType::bf16> : router_logits_kernel<DType::f16>,
      {grid, warps * warp_size}, stream, x, router, logits.as<float>(), totals);
}

}  // namespace octavo::ops::cuda
