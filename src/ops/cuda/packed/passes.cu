// The passes that come before some GEMMs with packed weights.

#include "ops/cuda/expert_rows.cuh"
#include "ops/cuda/packed/codecs.cuh"
#include "ops/cuda/packed/kernels.h"
#include "ops/cuda/row_grid.cuh"

namespace octavo::ops::cuda::packed {
namespace {

__global__ void gather_input_kernel(const __grid_constant__ Gemm gemm, int width, uint4* out) {
  await_inputs();
  const int expert = expert_of_row(gemm.groups, static_cast<int>(grid_row()));
  if (grid_column() >= width || expert < 0) return;
  const std::int32_t* inputs = gemm.weights.packed.inputs.of(expert) + grid_column();
  const auto* x =
      static_cast<const std::uint16_t*>(gemm.x.elements.data) + grid_row() * gemm.x.width();
  std::uint16_t octet[Octet::size];
#pragma unroll
  for (int i = 0; i < Octet::size; ++i) octet[i] = inputs[i] < 0 ? 0 : x[inputs[i]];
  out[(grid_row() * width + grid_column()) / Octet::size] = bits_as<uint4>(octet);
}

constexpr int widening_warps = 8;
constexpr int warp_tiles = 4;

/// Block x has every other one of 16 rows, which is one side of a strip. Its warps share out
/// columns, and write them through shared memory, in whole lines.
template <class C>
__global__ void __launch_bounds__(widening_warps* warp_size)
    widen_rows_kernel(const __grid_constant__ Stack stack, int first, int count, uint4* out) {
  __shared__ __align__(16) std::uint32_t memory[widening_warps][warp_tiles][strip_lines][36];
  const Layout& layout = stack.layout;
  const int lane = lane_index();
  const auto warp = static_cast<int>(threadIdx.x / warp_size);
  const auto first_row = static_cast<int>(blockIdx.x / 2 * 2 * strip_lines + blockIdx.x % 2);
  const auto first_tile = static_cast<int>(blockIdx.y * widening_warps + warp) * warp_tiles;
  const Place place = layout.place_of(first + first_row);
  const std::int64_t strip = place.strip;
  const float factor = stack.factors[strip * strip_rows + lane / 4 * 2 + place.side];
#pragma unroll
  for (int i = 0; i < warp_tiles; ++i) {
    const int tile = min(first_tile + i, layout.tiles() - 1);
    const TileReader<C> reader{
        layout, stack.codes + strip * layout.strip_code_bytes + tile * tile_bytes(C::kind),
        stack.records + strip * layout.strip_record_bytes, tile * tile_columns, lane};
    std::uint32_t pairs[tile_pairs];
    reader.decode(place.side, pairs);
    float scale = factor;
    if constexpr (C::scales_sums) scale *= place.side == 0 ? reader.scale(0).x : reader.scale(0).y;
#pragma unroll
    for (int pair = 0; pair < tile_pairs; ++pair) {
      const float2 values = unpack_pair(C::math, pairs[pair]);
      memory[warp][i][lane / 4][pair_column(lane, pair) / 2] =
          pack_pair(C::math, values.x * scale, values.y * scale);
    }
  }
  __syncwarp();  // the warp's tiles are written
  await_inputs();
  const int column = first_tile * tile_columns + lane * Octet::size;
#pragma unroll
  for (int line = 0; line < strip_lines; ++line) {
    const std::int64_t row = first_row + 2 * line;
    if (row >= count || column >= layout.columns) return;
    out[(row * layout.columns + column) / Octet::size] =
        reinterpret_cast<const uint4*>(memory[warp][lane / 8][line])[lane % 8];
  }
}

}  // namespace

void gather_input(const Gemm& gemm, const TensorView& out, cudaStream_t stream) {
  launch_early(gather_input_kernel, grid_over(out), stream, gemm, static_cast<int>(out.shape[1]),
               out.as<uint4>());
}

void widen_rows(const Stack& weights, int first, const TensorView& out, cudaStream_t stream) {
  const auto count = static_cast<int>(out.shape[0]);
  const dim3 grid(2 * ceil_div(count, 2 * strip_lines),
                  ceil_div(weights.layout.tiles(), widening_warps * warp_tiles));
  const auto launch = [&]<class C>(C) {
    launch_early(widen_rows_kernel<C>, {grid, widening_warps * warp_size}, stream, weights, first,
                 count, out.as<uint4>());
  };
  out.dtype == DType::bf16 ? with_codec<DType::bf16>(weights.layout, launch)
                           : with_codec<DType::f16>(weights.layout, launch);
}

}  // namespace octavo::ops::cuda::packed
