#pragma once

#include "attention/cuda/layout.h"
#include "device/cuda/ptx.cuh"

namespace octavo::attention::cuda {

/// Shared memory in which a crew of `Slices` warps adds up its products of Q and K, each of which
/// covers one slice of the channels. A thread has two keys of up to `MostRows` rows.
template <int Slices, int MostRows>
struct ScoreExchange {
  /// Steps alternate between the two sides. A warp that writes a side again has passed the barrier
  /// of the step between, so every warp has read it.
  float4 parts[2][group_warps / Slices][Slices][MostRows / 2][warp_size];

  /// The whole warpgroup must call it. A crew adds in one order, so its softmaxes agree to the bit.
  template <int Rows>
  __device__ __forceinline__ void add_up(float (&products)[Rows][2], WarpPlace<Slices> place,
                                         int side) {
    auto& crew = parts[side][place.crew];
#pragma unroll
    for (int r = 0; r < Rows; r += 2) {
      crew[place.slice][r / 2][lane_index()] = {products[r][0], products[r][1], products[r + 1][0],
                                                products[r + 1][1]};
    }
    sync_group();  // every slice's products are written
#pragma unroll
    for (int r = 0; r < Rows; r += 2) {
      float4 sum = crew[0][r / 2][lane_index()];
#pragma unroll
      for (int slice = 1; slice < Slices; ++slice) {
        const float4 part = crew[slice][r / 2][lane_index()];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      products[r][0] = sum.x;
      products[r][1] = sum.y;
      products[r + 1][0] = sum.z;
      products[r + 1][1] = sum.w;
    }
  }
};

/// A warp that holds the whole head has nothing to add.
template <int MostRows>
struct ScoreExchange<1, MostRows> {
  template <int Rows>
  __device__ __forceinline__ void add_up(float (&)[Rows][2], WarpPlace<1>, int) {}
};

}  // namespace octavo::attention::cuda
