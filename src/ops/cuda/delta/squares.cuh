#pragma once

// Matrix products on tensor cores, in squares of 16 × 16.

#include "device/cuda/tile_layout.h"
#include "ops/cuda/block.cuh"
#include "ops/cuda/delta/kernels.h"

namespace octavo::ops::cuda::delta {

constexpr int square_side = 16;
constexpr int tile_squares = tile_tokens / square_side;
constexpr int head_squares = head_dim / square_side;

/// A lane's eight numbers of a square of float32 sums.
struct Square {
  static constexpr int size = 8;
  float values[size];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }

  __device__ __forceinline__ static int row(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
  __device__ __forceinline__ static int column(int i) {
    return i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
  }

  /// As a left factor, whose layout is the same.
  template <DType Math>
  __device__ __forceinline__ Fragment rounded() const {
    return bits_as<Fragment>(bits_as<Octet>(*this).pack(Math));
  }

  template <DType Math>
  __device__ __forceinline__ static Square widened(const Fragment& left) {
    return bits_as<Square>(Octet::unpack(Math, bits_as<uint4>(left)));
  }

  template <DType Math>
  __device__ __forceinline__ void add_product(const Fragment& left, const Fragment& right) {
    multiply_add<Math>(left, right[0], right[1], values[0], values[1], values[2], values[3]);
    multiply_add<Math>(left, right[2], right[3], values[4], values[5], values[6], values[7]);
  }
};

/// `Width` 16-bit numbers for each of a tile's tokens, in shared memory. A square of it is named by
/// how many squares lie above it and before it, and can be loaded as either factor of a product.
template <int Width>
class alignas(128) Tile {
 public:
  using Layout = TileLayout<tile_tokens, 2 * Width>;

  __device__ __forceinline__ void* unit(int token, int index) {
    return bytes_ + Layout::offset(token, index);
  }

  __device__ __forceinline__ Fragment left(int above, int before) const {
    return load_four_matrices<false>(downwards(above, before));
  }
  __device__ __forceinline__ Fragment left_transposed(int above, int before) const {
    return load_four_matrices<true>(across(above, before));
  }
  __device__ __forceinline__ Fragment right(int above, int before) const {
    return load_four_matrices<true>(downwards(above, before));
  }
  __device__ __forceinline__ Fragment right_transposed(int above, int before) const {
    return load_four_matrices<false>(across(above, before));
  }

 private:
  // A lane's row for `ldmatrix`, which takes the square's quarters in one of two orders.

  __device__ __forceinline__ SharedAddress downwards(int above, int before) const {
    return address(above, before, threadIdx.x % 16, threadIdx.x / 16 % 2);
  }
  __device__ __forceinline__ SharedAddress across(int above, int before) const {
    return address(above, before, threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8, threadIdx.x / 8 % 2);
  }

  __device__ __forceinline__ SharedAddress address(int above, int before, int row, int half) const {
    return shared_address(bytes_) +
           Layout::offset_below(above * square_side, row, 2 * before + half);
  }

  std::byte bytes_[Layout::bytes];
};

}  // namespace octavo::ops::cuda::delta
