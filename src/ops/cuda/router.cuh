#pragma once

// A warp's part in a router's logits: 16 experts by 8 tokens, over `warp_columns` columns.

#include "ops/cuda/block.cuh"

namespace octavo::ops::cuda {

constexpr int block_experts = 16;
/// Each lane loads this many octets of a row in a round. A sum does not care about the order of its
/// columns, so they serve as `mma.sync`'s fragments as they are.
constexpr int octets = 4;
constexpr int warp_columns = 4 * octets * Octet::size;

struct RowPart {
  Fragment words[octets];

  /// From a whole row's `warp_columns` columns.
  __device__ __forceinline__ static RowPart at(const uint4* columns) {
    RowPart part;
#pragma unroll
    for (int i = 0; i < octets; ++i) {
      const uint4 words = columns[4 * i + lane_index() % 4];
      part.words[i] = {{words.x, words.y, words.z, words.w}};
    }
    return part;
  }

  /// Rows and columns outside the matrix are zeros. Its rows are `pitch` elements apart.
  __device__ __forceinline__ static RowPart load(const void* matrix, int rows, int width, int pitch,
                                                 int row, int first_column) {
    RowPart part = {};
#pragma unroll
    for (int i = 0; i < octets; ++i) {
      const int column = first_column + (4 * i + lane_index() % 4) * Octet::size;
      if (row >= rows || column >= width) continue;
      const uint4 words =
          static_cast<const uint4*>(matrix)[(std::int64_t{row} * pitch + column) / Octet::size];
      part.words[i] = {{words.x, words.y, words.z, words.w}};
    }
    return part;
  }

  __device__ __forceinline__ static RowPart load(const TensorView& matrix, int row,
                                                 int first_column) {
    const auto width = static_cast<int>(matrix.shape[1]);
    return load(matrix.data, static_cast<int>(matrix.shape[0]), width, width, row, first_column);
  }
};

template <DType Math>
__device__ __forceinline__ void add_products(const RowPart& top, const RowPart& bottom,
                                             const RowPart& token, float (&sums)[4]) {
#pragma unroll
  for (int step = 0; step < 2 * octets; ++step) {
    const int i = step / 2;
    const int word = step % 2 * 2;
    multiply_add<Math>({{top.words[i][word], bottom.words[i][word], top.words[i][word + 1],
                         bottom.words[i][word + 1]}},
                       token.words[i][word], token.words[i][word + 1], sums[0], sums[1], sums[2],
                       sums[3]);
  }
}

}  // namespace octavo::ops::cuda
