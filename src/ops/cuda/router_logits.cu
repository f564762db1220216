// A router's logits for few tokens. The matrix is small and the step waits for the result, so each
// warp holds its first columns of weights in registers before the tokens arrive.

#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/tile_layout.h"
#include "ops/cuda/route.h"
#include "ops/cuda/router.cuh"

namespace octavo::ops::cuda {
namespace {

constexpr int warps = 16;
constexpr int block_tokens = 8;
/// A block for each run of tokens (x) and of experts (y). Its warps share out the columns.
template <DType Math>
__global__ void __launch_bounds__(warps* warp_size)
    router_logits_kernel(const __grid_constant__ TensorView x,
                         const __grid_constant__ TensorView router, const float* bias,
                         float* logits, int* totals) {
  __shared__ float parts[warps][block_tokens][block_experts];
  const auto warp = static_cast<int>(threadIdx.x / warp_size);
  const int row = lane_index() / 4;
  const auto first_token = static_cast<int>(blockIdx.x * block_tokens);
  const auto first_expert = static_cast<int>(blockIdx.y * block_experts);
  int column = warp * warp_columns;
  RowPart top = RowPart::load(router, first_expert + row, column);
  RowPart bottom = RowPart::load(router, first_expert + row + 8, column);
  const auto expert = static_cast<int>(threadIdx.x % block_experts);
  float sum =
      bias != nullptr && first_expert + expert < router.shape[0] ? bias[first_expert + expert] : 0;
  await_inputs();
  if (blockIdx.x == 0 && threadIdx.x < block_experts &&
      first_expert + threadIdx.x < router.shape[0])
    totals[first_expert + threadIdx.x] = 0;

  float sums[4] = {};
  while (true) {
    add_products<Math>(top, bottom, RowPart::load(x, first_token + row, column), sums);
    column += warps * warp_columns;
    if (column >= x.shape[1]) break;
    top = RowPart::load(router, first_expert + row, column);
    bottom = RowPart::load(router, first_expert + row + 8, column);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    parts[warp][accumulator_column(lane_index(), i % 2)][row + i / 2 * 8] = sums[i];
  __syncthreads();  // every warp's part is written

  const auto token = static_cast<int>(threadIdx.x / block_experts);
  if (token >= block_tokens || first_token + token >= x.shape[0] ||
      first_expert + expert >= router.shape[0])
    return;
#pragma unroll
  for (const auto& part : parts) sum += part[token][expert];
  logits[(first_token + token) * router.shape[0] + first_expert + expert] = sum;
}

}  // namespace

void find_router_logits(const Route& args, const TensorView& x, const TensorView& router,
                        const TensorView& logits, cudaStream_t stream) {
  const dim3 grid(static_cast<unsigned>(ceil_div(x.shape[0], block_tokens)),
                  static_cast<unsigned>(ceil_div(router.shape[0], block_experts)));
  launch_early(
      x.dtype == DType::bf16 ? router_logits_kernel<DType::bf16> : router_logits_kernel<DType::f16>,
      {grid, warps * warp_size}, stream, x, router, args.logit_bias, logits.as<float>(),
      args.totals);
}

}  // namespace octavo::ops::cuda
