#pragma once

// The small matrix product behind both queries × keys and weights × values.

#include "device/cpu/simd_codec.h"

namespace octavo::attention::cpu {
OCTAVO_SIMD_BEGIN

/// Rows of floats, `stride` apart.
struct Rows {
  float* data;
  int stride;

  float* operator[](int row) const { return data + row * stride; }
  Rows from(int row, int column = 0) const { return {(*this)[row] + column, stride}; }
  simd::Floats load(int row, int column) const { return simd::load((*this)[row] + column); }
};

/// out = left × right, plus out × its row's `decay` if that is given. Each element is summed from
/// zero in order of depth, however the rows and columns are grouped.
template <class Right>
struct Product {
  Rows left;    ///< [rows, depth]
  Right right;  ///< [depth, columns], with the `load` of `Rows`
  Rows out;     ///< [rows, columns]
  int depth;
  int columns;  ///< whole vectors
  const float* decay = nullptr;
};

// A patch of the output fills three quarters of the registers.
constexpr int patch_rows = 6;
constexpr int patch_vectors = simd::registers / 8;

template <int Height, int Vectors, class Right>
void multiply_patch(const Product<Right>& product, int row, int column) {
  const Rows left = product.left.from(row);
  const Right right = product.right;
  simd::Floats sums[Height][Vectors] = {};
  for (int k = 0; k < product.depth; ++k) {
    simd::Floats vectors[Vectors];
    OCTAVO_UNROLL
    for (int v = 0; v < Vectors; ++v) vectors[v] = right.load(k, column + v * simd::lanes);
    OCTAVO_UNROLL
    for (int r = 0; r < Height; ++r) {
      const simd::Floats factor = simd::splat(left[r][k]);
      OCTAVO_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = simd::fma(factor, vectors[v], sums[r][v]);
    }
  }
  const Rows out = product.out.from(row, column);
  const float* decay = product.decay;
  OCTAVO_UNROLL
  for (int r = 0; r < Height; ++r) {
    OCTAVO_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* target = out[r] + v * simd::lanes;
      simd::Floats sum = sums[r][v];
      if (decay) sum = simd::fma(simd::load(target), simd::splat(decay[row + r]), sum);
      simd::store(sum, target);
    }
  }
}

/// Computes the rows [row, end) of the product.
template <class Right, int Height = patch_rows>
void multiply(const Product<Right>& product, int row, int end) {
  constexpr int width = patch_vectors * simd::lanes;
  for (; row + Height <= end; row += Height) {
    int column = 0;
    for (; column + width <= product.columns; column += width) {
      multiply_patch<Height, patch_vectors>(product, row, column);
    }
    for (; column < product.columns; column += simd::lanes) {
      multiply_patch<Height, 1>(product, row, column);
    }
  }
  if constexpr (Height > 1) {
    if (row < end) multiply<Right, Height - 1>(product, row, end);
  }
}

OCTAVO_SIMD_END
}  // namespace octavo::attention::cpu
