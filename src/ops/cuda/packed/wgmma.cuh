#pragma once

// The packed GEMM on Hopper's `wgmma`, which takes the decoded weights from registers and reads x
// itself. One warpgroup decodes while the other's products run.

#include "device/cuda/sm90/ptx.cuh"
#include "device/cuda/sm90/wgmma.cuh"
#include "ops/cuda/packed/kernel.cuh"

namespace octavo::ops::cuda::packed {

__device__ __forceinline__ void await_earlier_products() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

struct WgmmaCores {
  static constexpr int few_registers = 80;
  template <class S>
  static constexpr bool trades_registers = S::tokens == many_tokens.tokens;

  template <class S>
  __device__ __forceinline__ static void become_consumer() {
    if constexpr (trades_registers<S>) grow_registers<216>();
  }

  template <class S>
  __device__ __forceinline__ static void become_producer() {
    if constexpr (trades_registers<S>) shrink_registers<72>();
  }

  template <int Tokens, class S>
  __device__ __forceinline__ static void multiply(const S& stage, const Layout& layout, int warp,
                                                  int lane, Sums<S>& sums) {
    const MatrixDescriptor<typename S::X> x(stage.x);
    publish_to_tensor_cores();  // x, which `cp.async` wrote
#pragma unroll
    for (int part = 0; part < S::tiles * S::warp_strips; ++part) {
      const int tile = part / S::warp_strips;
      const int strip = part % S::warp_strips;
      Fragment weights[tile_fragments];
      stage.reader(layout, warp * S::warp_strips + strip, tile, lane).decode(weights);
#pragma unroll
      for (Fragment& fragment : weights) pin(fragment);
      begin_products();
#pragma unroll
      for (int i = 0; i < tile_fragments; ++i) {
        multiply_registers_by_rows<S::C::math, Tokens>(
            weights[i], x.columns_from(2 * (tile * tile_columns + i * fragment_columns)),
            sums[strip]);
      }
      commit_products();
      await_earlier_products();  // which frees their fragments' registers
    }
#pragma unroll
    for (auto& strip : sums) await_products<0>(strip);
  }
};

template <DType Math>
void multiply_by_wgmma(const Job& job, cudaStream_t stream) {
  with_codec<Math>(job.gemm.weights.packed.layout, [&]<class C>(C) {
    if constexpr (bits_of(C::kind) == 4) {
      launch_if_tiled<C, WgmmaCores, few_tokens>(job, stream);
      launch_if_tiled<C, WgmmaCores, some_tokens>(job, stream);
      launch_if_tiled<C, WgmmaCores, many_rows>(job, stream);
      launch_if_tiled<C, WgmmaCores, many_tokens>(job, stream);
    }
  });
}

}  // namespace octavo::ops::cuda::packed
