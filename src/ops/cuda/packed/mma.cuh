#pragma once

// The packed GEMM on `mma.sync`, for any GPU.

#include "ops/cuda/packed/kernel.cuh"

namespace octavo::ops::cuda::packed {

struct MmaCores {
  static constexpr int few_registers = 64;
  template <class S>
  __device__ __forceinline__ static void become_consumer() {}
  template <class S>
  __device__ __forceinline__ static void become_producer() {}

  template <int Tokens, class S>
  __device__ __forceinline__ static void multiply(const S& stage, const Layout& layout, int warp,
                                                  int lane, Sums<S>& sums) {
    using C = typename S::C;
#pragma unroll
    for (int tile = 0; tile < S::tiles; ++tile) {
      Fragment weights[S::warp_strips][tile_fragments];
      typename C::Scale scales[S::warp_strips];
#pragma unroll
      for (int strip = 0; strip < S::warp_strips; ++strip) {
        const auto reader = stage.reader(layout, warp * S::warp_strips + strip, tile, lane);
        reader.decode(weights[strip]);
        scales[strip] = reader.scale(0);
      }
#pragma unroll
      for (int token = 0; token < Tokens; token += 8) {
        const auto x_at = [&](int unit) {
          return load_four_matrices<false>(
              shared_address(stage.x) +
              S::X::offset_below(token, lane % 8, 8 * tile + unit + lane / 8));
        };
        const Fragment x[2] = {x_at(0), x_at(4)};
#pragma unroll
        for (int strip = 0; strip < S::warp_strips; ++strip)
          add_tile<C>(weights[strip], scales[strip], x, sums[strip], token / 4);
      }
    }
  }

 private:
  /// For eight tokens, of which the lane's are the sums' columns `first` and the next.
  template <class C, int Columns>
  __device__ __forceinline__ static void add_tile(const Fragment (&weights)[tile_fragments],
                                                  const typename C::Scale& scale,
                                                  const Fragment (&x)[2], float (&sums)[2][Columns],
                                                  int first) {
    float part[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) part[i] = C::scales_sums ? 0 : sums[i / 2][first + i % 2];
#pragma unroll
    for (int i = 0; i < tile_fragments; ++i) {
      multiply_add<C::math>(weights[i], x[i / 2][i % 2 * 2], x[i / 2][i % 2 * 2 + 1], part[0],
                            part[1], part[2], part[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& sum = sums[i / 2][first + i % 2];
      if constexpr (C::scales_sums) {
        sum = fmaf(part[i], i < 2 ? scale.x : scale.y, sum);
      } else {
        sum = part[i];
      }
    }
  }
};

template <DType Math>
void multiply_by_mma(const Job& job, cudaStream_t stream) {
  with_codec<Math>(job.gemm.weights.packed.layout, [&]<class C>(C) {
    launch_if_tiled<C, MmaCores, few_tokens>(job, stream);
    launch_if_tiled<C, MmaCores, some_tokens>(job, stream);
    launch_if_tiled<C, MmaCores, many_rows>(job, stream);
  });
}

}  // namespace octavo::ops::cuda::packed
