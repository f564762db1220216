// 16-bit activations times e4m3 weights, which are widened in registers on their way to `mma.sync`.
//
// The weights are the instruction's 16-row side, so a few tokens waste little. A sum does not care
// about the order of its columns: each lane takes 16 adjacent ones of both sides, in plain loads.

#include "device/cuda/ptx.cuh"
#include "core/integer.h"
#include "device/cuda/runtime.h"
#include "ops/cuda/block.cuh"
#include "ops/cuda/kernels.h"

namespace octavo::ops::cuda {
namespace {

using namespace attention::cuda;

// A warp multiplies `warp_rows` rows of weights by `chunk_columns` columns at a time.
constexpr int row_tiles = 2;
constexpr int warp_rows = 16 * row_tiles;
constexpr int chunk_columns = 64;
constexpr int steps = chunk_columns / 16;

/// How a block's warps share out rows of weights, tokens and columns. Each has `TokenTiles` × 8
/// tokens.
template <int RowWarps, int TokenWarps, int Chunks, int TokenTiles, int Stages>
struct Tiling {
  static constexpr int row_warps = RowWarps;
  static constexpr int token_warps = TokenWarps;
  static constexpr int chunks = Chunks;
  static constexpr int token_tiles = TokenTiles;
  static constexpr int stages = Stages;
  static constexpr int rows = RowWarps * warp_rows;
  static constexpr int tokens = TokenWarps * TokenTiles * 8;
  static constexpr int columns = Chunks * chunk_columns;
  static constexpr int threads = RowWarps * TokenWarps * Chunks * warp_size;

  /// Indexed last by a lane's place among the four that share a row. Odd chunks of weights and odd
  /// halves of x swap neighbouring rows, which keeps the copies free of bank conflicts.
  struct Stage {
    uint4 weights[Chunks][rows][4];
    uint4 x[Chunks][2][tokens][4];
  };

  union Shared {
    Stage ring[Stages];
    float sums[Chunks][tokens][rows + 4];
  };
  static_assert(sizeof(Shared) <= 99 << 10, "the limit of sm_86 and sm_89");
};

using FewTokens = Tiling<1, 1, 4, 2, 4>;
using SomeTokens = Tiling<1, 2, 2, 4, 4>;
static_assert(SomeTokens::tokens == max_widened_tokens);

/// One thread's part in a block's tile of the output.
template <DType Math, class T>
class Tile {
 public:
  __device__ __forceinline__ Tile(const WidenedProduct& product, typename T::Shared& shared)
      : p_(product), shared_(shared) {}

  __device__ __forceinline__ int rounds() const { return ceil_div(columns_, T::columns); }

  /// Starts the copies for one round. What lies outside either side becomes zeros.
  __device__ __forceinline__ void fetch(int round) const {
    typename T::Stage& stage = shared_.ring[round % T::stages];
    for_each_piece<T::rows, 16>(p_.weights, first_row_, round,
                                [&](int row, int chunk, int piece) -> uint4& {
                                  return stage.weights[chunk][row ^ (chunk & 1)][piece];
                                });
    for_each_piece<T::tokens, 8>(p_.x, first_token_, round,
                                 [&](int token, int chunk, int piece) -> uint4& {
                                   return stage.x[chunk][piece & 1][token ^ (piece & 1)][piece / 2];
                                 });
  }

  __device__ __forceinline__ void load_scales(int round) {
    const int column = min(round * T::columns + chunk_ * chunk_columns, columns_ - 1);
    const float* scales = p_.scales + column / group_columns * p_.group_stride;
#pragma unroll
    for (int i = 0; i < 2 * row_tiles; ++i) {
      scales_[i] = __ldg(scales + min(first_row_ + row_ + 8 * i, rows_ - 1));
    }
  }

  __device__ __forceinline__ void multiply(int round) {
    const typename T::Stage& stage = shared_.ring[round % T::stages];
    Fragment weights[row_tiles][steps];
#pragma unroll
    for (int tile = 0; tile < row_tiles; ++tile) widen(stage, row_ + 16 * tile, weights[tile]);
#pragma unroll
    for (int tokens = 0; tokens < T::token_tiles; ++tokens) {
      const int token = token_ + 8 * tokens + lane_index() / 4;
      const Fragment x[2] = {bits_as<Fragment>(stage.x[chunk_][0][token][place_]),
                             bits_as<Fragment>(stage.x[chunk_][1][token ^ 1][place_])};
#pragma unroll
      for (int tile = 0; tile < row_tiles; ++tile) {
        float part[4] = {};
#pragma unroll
        for (int step = 0; step < steps; ++step) {
          multiply_add<Math>(weights[tile][step], x[step / 2][step % 2 * 2],
                             x[step / 2][step % 2 * 2 + 1], part[0], part[1], part[2], part[3]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sums_[tokens][tile][i] += part[i] * scales_[2 * tile + i / 2];
      }
    }
  }

  /// Goes through shared memory, to add up the chunks and to write along the output's rows.
  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int tokens = 0; tokens < T::token_tiles; ++tokens) {
#pragma unroll
      for (int i = 0; i < 4 * row_tiles; ++i) {
        shared_.sums[chunk_][token_ + 8 * tokens + 2 * place_ + i % 2][row_ + i / 2 * 8] =
            sums_[tokens][i / 4][i % 4];
      }
    }
    __syncthreads();  // every warp's sums are written
    const int tokens = min(T::tokens, static_cast<int>(p_.x.shape[0]) - first_token_);
    const int row = static_cast<int>(threadIdx.x) % T::rows;
    if (first_row_ + row >= rows_) return;
    for (int token = static_cast<int>(threadIdx.x) / T::rows; token < tokens;
         token += T::threads / T::rows) {
      float sum = 0;
#pragma unroll
      for (const auto& chunk : shared_.sums) sum += chunk[token][row];
      store_element(p_.out, std::int64_t{first_token_ + token} * rows_ + first_row_ + row,
                    Math == DType::f16 ? 256 * sum : sum);
    }
  }

 private:
  /// Copies `Rows` rows of `source`, in pieces of 16 bytes that hold `Elements` each.
  template <int Rows, int Elements, class Target>
  __device__ __forceinline__ void for_each_piece(const TensorView& source, int first, int round,
                                                 Target target) const {
    constexpr int per_row = T::columns / Elements;
    constexpr int per_chunk = chunk_columns / Elements;
    static_assert(T::threads % per_row == 0 && Rows * per_row % T::threads == 0);
    const int piece = static_cast<int>(threadIdx.x % per_row);
    const int column = round * T::columns + piece * Elements;
#pragma unroll
    for (int i = 0; i < Rows * per_row / T::threads; ++i) {
      const int row = static_cast<int>(threadIdx.x / per_row) + i * (T::threads / per_row);
      const bool present = first + row < static_cast<int>(source.shape[0]) && column < columns_;
      const unsigned index =
          present ? (first + row) * (columns_ / Elements) + column / Elements : 0;
      copy_async<Reuse::likely>(shared_address(&target(row, piece / per_chunk, piece % per_chunk)),
                                static_cast<const uint4*>(source.data) + index, present);
    }
  }

  __device__ __forceinline__ void widen(const typename T::Stage& stage, int row,
                                        Fragment (&weights)[steps]) const {
    const auto top = bits_as<Fragment>(stage.weights[chunk_][row ^ (chunk_ & 1)][place_]);
    const auto bottom = bits_as<Fragment>(stage.weights[chunk_][(row + 8) ^ (chunk_ & 1)][place_]);
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      weights[step] = {{widen_pair<Math>(top[step], 0), widen_pair<Math>(bottom[step], 0),
                        widen_pair<Math>(top[step], 1), widen_pair<Math>(bottom[step], 1)}};
    }
  }

  const WidenedProduct& p_;
  typename T::Shared& shared_;
  const int rows_ = static_cast<int>(p_.weights.shape[0]);
  const int columns_ = static_cast<int>(p_.weights.shape[1]);
  const int first_token_ = static_cast<int>(blockIdx.x) * T::tokens;
  const int first_row_ = static_cast<int>(blockIdx.y) * T::rows;
  // Within the tile: this lane's first row, and its warp's first token and its chunk.
  const int warp_ = static_cast<int>(threadIdx.x / warp_size);
  const int row_ = warp_ % T::row_warps * warp_rows + lane_index() / 4;
  const int token_ = warp_ / T::row_warps % T::token_warps * T::token_tiles * 8;
  const int chunk_ = T::chunks == 1 ? 0 : warp_ / (T::row_warps * T::token_warps);
  const int place_ = lane_index() % 4;
  float scales_[2 * row_tiles] = {};
  float sums_[T::token_tiles][row_tiles][4] = {};
};

template <DType Math, class T>
__global__ void __launch_bounds__(T::threads)
    widened_product_kernel(const __grid_constant__ WidenedProduct product) {
  extern __shared__ uint4 memory[];
  Tile<Math, T> tile(product, *reinterpret_cast<typename T::Shared*>(memory));
  const auto fetch = [&](int round) {
    if (round < tile.rounds()) tile.fetch(round);
    commit_copies();
  };
  for (int round = 0; round < T::stages - 1; ++round) fetch(round);
  for (int round = 0; round < tile.rounds(); ++round) {
    tile.load_scales(round);
    wait_for_copies<T::stages - 2>();
    __syncthreads();  // this round's stage has landed, and the last round's has been read
    fetch(round + T::stages - 1);
    tile.multiply(round);
  }
  __syncthreads();  // the ring has been read, and may become the sums
  tile.store();
}

template <class T>
void launch(const WidenedProduct& product, cudaStream_t stream) {
  const auto kernel = product.x.dtype == DType::bf16 ? widened_product_kernel<DType::bf16, T>
                                                     : widened_product_kernel<DType::f16, T>;
  constexpr int bytes = sizeof(typename T::Shared);
  device::cuda::check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
      "ops.linear");
  const dim3 grid(static_cast<unsigned>(ceil_div(product.x.shape[0], T::tokens)),
                  static_cast<unsigned>(ceil_div(product.weights.shape[0], T::rows)));
  kernel<<<grid, T::threads, bytes, stream>>>(product);
}

}  // namespace

void multiply_widened(const WidenedProduct& product, cudaStream_t stream) {
  if (product.x.shape[0] <= FewTokens::tokens) return launch<FewTokens>(product, stream);
  launch<SomeTokens>(product, stream);
}

}  // namespace octavo::ops::cuda
