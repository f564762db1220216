// 16-bit activations times 16-bit or e4m3 weights, on `mma.sync`. Codes are widened in registers.
//
// The weights are the instruction's 16-row side, so a few tokens waste little. A sum does not care
// about the order of its columns: each lane takes 16 adjacent ones of both sides, in plain loads.

#include "core/integer.h"
#include "device/cuda/runtime.h"
#include "device/cuda/widen.cuh"
#include "ops/cuda/block.cuh"
#include "ops/cuda/gemm.h"

namespace octavo::ops::cuda {
namespace {

// A warp multiplies `warp_rows` rows of weights by `chunk_columns` columns at a time.
constexpr int row_tiles = 2;
constexpr int warp_rows = 16 * row_tiles;
constexpr int chunk_columns = 64;
constexpr int steps = chunk_columns / 16;

/// How a block's warps share out rows of weights, tokens and columns. Each has `TokenTiles` × 8
/// tokens.
template <bool Widens, int RowWarps, int TokenWarps, int Chunks, int TokenTiles, int Stages>
struct Tiling {
  static constexpr bool widens = Widens;
  static constexpr int row_warps = RowWarps;
  static constexpr int token_warps = TokenWarps;
  static constexpr int chunks = Chunks;
  static constexpr int token_tiles = TokenTiles;
  static constexpr int stages = Stages;
  static constexpr int rows = RowWarps * warp_rows;
  static constexpr int tokens = TokenWarps * TokenTiles * 8;
  static constexpr int columns = Chunks * chunk_columns;
  static constexpr int threads = RowWarps * TokenWarps * Chunks * warp_size;

  /// Indexed last by a lane's place among the four that share a row. Odd chunks of codes and odd
  /// halves of 16-bit elements swap neighbouring rows, which keeps the copies free of bank
  /// conflicts.
  struct Stage {
    uint4 weights[Chunks][Widens ? 1 : 2][rows][4];
    uint4 x[Chunks][2][tokens][4];
  };

  union Shared {
    Stage ring[Stages];
    float sums[Chunks][tokens][rows + 4];
  };
  static_assert(sizeof(Shared) <= 99 << 10, "the limit of sm_86 and sm_89");
};

template <bool Widens>
using FewTokens = Tiling<Widens, 1, 1, 4, 2, 4>;
using SomeTokens = Tiling<true, 1, 2, 2, 4, 4>;
static_assert(SomeTokens::tokens == max_mma_tokens);
/// Experts have tiles enough for every multiprocessor, so theirs can be larger.
template <bool Widens>
using LargeGroups = Tiling<Widens, 4, 1, 1, 8, 4>;

struct Params {
  Gemm gemm;
  TensorView out;
  int row_blocks;
  int token_blocks;  ///< in each group
};

/// A block's tile of the output. It may have no tokens.
struct Corner {
  int expert;
  int first_row;
  int first_token;
  int tokens;

  template <class T>
  __device__ __forceinline__ static Corner of(const Params& p) {
    const Groups& groups = p.gemm.groups;
    const auto index = static_cast<int>(blockIdx.x / p.row_blocks);
    RowGroup group{0, 0, static_cast<int>(p.gemm.x.rows())};
    if (groups.list != nullptr)
      group =
          index / p.token_blocks < *groups.count ? groups.list[index / p.token_blocks] : RowGroup{};
    const int skipped = index % p.token_blocks * T::tokens;
    return {group.expert, static_cast<int>(blockIdx.x % p.row_blocks) * T::rows,
            group.first_row + skipped, min(T::tokens, group.rows - skipped)};
  }
};

/// One thread's part in a block's tile of the output.
template <DType Math, class T>
class Tile {
 public:
  __device__ __forceinline__ Tile(const Params& p, const Corner& corner, typename T::Shared& shared)
      : p_(p), corner_(corner), shared_(shared) {}

  __device__ __forceinline__ int rounds() const { return ceil_div(columns_, T::columns); }

  /// Starts the copies for one round. What lies outside either side becomes zeros.
  __device__ __forceinline__ void fetch(int round) const {
    typename T::Stage& stage = shared_.ring[round % T::stages];
    for_each_piece<T::rows, T::widens ? 16 : 8>(
        p_.gemm.weights.elements, stacked_row_, rows_, round,
        [&](int row, int chunk, int piece) -> uint4& {
          if constexpr (T::widens)
            return stage.weights[chunk][0][row ^ (chunk & 1)][piece];
          else
            return stage.weights[chunk][piece & 1][row ^ (piece & 1)][piece / 2];
        });
    for_each_piece<T::tokens, 8>(p_.gemm.x.elements, corner_.first_token, corner_.tokens, round,
                                 [&](int token, int chunk, int piece) -> uint4& {
                                   return stage.x[chunk][piece & 1][token ^ (piece & 1)][piece / 2];
                                 });
  }

  __device__ __forceinline__ void load_scales(int round) {
    const Weights& weights = p_.gemm.weights;
    const int column = min(round * T::columns + chunk_ * chunk_columns, columns_ - 1);
    const float* scales =
        weights.scales + column / group_columns * weights.scale_stride + stacked_row_;
#pragma unroll
    for (int i = 0; i < 2 * row_tiles; ++i)
      scales_[i] = __ldg(scales + min(row_ + 8 * i, rows_ - 1));
  }

  __device__ __forceinline__ void multiply(int round) {
    const typename T::Stage& stage = shared_.ring[round % T::stages];
    Fragment weights[row_tiles][steps];
#pragma unroll
    for (int tile = 0; tile < row_tiles; ++tile)
      read_weights(stage, row_ + 16 * tile, weights[tile]);
#pragma unroll
    for (int tokens = 0; tokens < T::token_tiles; ++tokens) {
      if (token_ + 8 * tokens >= corner_.tokens) break;
      const int token = token_ + 8 * tokens + lane_index() / 4;
      const Fragment x[2] = {bits_as<Fragment>(stage.x[chunk_][0][token][place_]),
                             bits_as<Fragment>(stage.x[chunk_][1][token ^ 1][place_])};
#pragma unroll
      for (int tile = 0; tile < row_tiles; ++tile) {
        float unscaled[4] = {};
        float(&part)[4] = T::widens ? unscaled : sums_[tokens][tile];
#pragma unroll
        for (int step = 0; step < steps; ++step) {
          multiply_add<Math>(weights[tile][step], x[step / 2][step % 2 * 2],
                             x[step / 2][step % 2 * 2 + 1], part[0], part[1], part[2], part[3]);
        }
        if constexpr (T::widens) {
#pragma unroll
          for (int i = 0; i < 4; ++i) sums_[tokens][tile][i] += part[i] * scales_[2 * tile + i / 2];
        }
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
    const int row = static_cast<int>(threadIdx.x) % T::rows;
    if (row >= rows_) return;
    for (int token = static_cast<int>(threadIdx.x) / T::rows; token < corner_.tokens;
         token += T::threads / T::rows) {
      float sum = 0;
#pragma unroll
      for (const auto& chunk : shared_.sums) sum += chunk[token][row];
      store_element(p_.out,
                    std::int64_t{corner_.first_token + token} * p_.gemm.weights.outputs +
                        corner_.first_row + row,
                    T::widens && Math == DType::f16 ? 256 * sum : sum);
    }
  }

 private:
  /// Copies `count` of `Rows` rows of `source`, in pieces of 16 bytes that hold `Elements` each.
  template <int Rows, int Elements, class Target>
  __device__ __forceinline__ void for_each_piece(const TensorView& source, int first, int count,
                                                 int round, Target target) const {
    constexpr int per_row = T::columns / Elements;
    constexpr int per_chunk = chunk_columns / Elements;
    static_assert(T::threads % per_row == 0 && Rows * per_row % T::threads == 0);
    const int piece = static_cast<int>(threadIdx.x % per_row);
    const int column = round * T::columns + piece * Elements;
    const auto* corner =
        static_cast<const uint4*>(source.data) + std::int64_t{first} * (columns_ / Elements);
#pragma unroll
    for (int i = 0; i < Rows * per_row / T::threads; ++i) {
      const int row = static_cast<int>(threadIdx.x / per_row) + i * (T::threads / per_row);
      const bool present = row < count && column < columns_;
      const unsigned index = present ? row * (columns_ / Elements) + column / Elements : 0;
      copy_async<Reuse::likely>(shared_address(&target(row, piece / per_chunk, piece % per_chunk)),
                                corner + index, present);
    }
  }

  __device__ __forceinline__ void read_weights(const typename T::Stage& stage, int row,
                                               Fragment (&weights)[steps]) const {
    const auto words = [&](int half, int of_row) {
      const int swap = T::widens ? chunk_ & 1 : half;
      return bits_as<Fragment>(stage.weights[chunk_][half][of_row ^ swap][place_]);
    };
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      const Fragment top = words(T::widens ? 0 : step / 2, row);
      const Fragment bottom = words(T::widens ? 0 : step / 2, row + 8);
      if constexpr (T::widens) {
        weights[step] = {{widen_pair<Math>(top[step], 0), widen_pair<Math>(bottom[step], 0),
                          widen_pair<Math>(top[step], 1), widen_pair<Math>(bottom[step], 1)}};
      } else {
        const int word = step % 2 * 2;
        weights[step] = {{top[word], bottom[word], top[word + 1], bottom[word + 1]}};
      }
    }
  }

  const Params& p_;
  const Corner corner_;
  typename T::Shared& shared_;
  const int rows_ = p_.gemm.weights.outputs - corner_.first_row;  ///< from the tile's first on
  const int columns_ = static_cast<int>(p_.gemm.x.width());
  const int stacked_row_ = corner_.expert * p_.gemm.weights.outputs + corner_.first_row;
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
__global__ void __launch_bounds__(T::threads) mma_gemm_kernel(const __grid_constant__ Params p) {
  extern __shared__ uint4 memory[];
  const Corner corner = Corner::of<T>(p);
  if (corner.tokens <= 0) return;
  Tile<Math, T> tile(p, corner, *reinterpret_cast<typename T::Shared*>(memory));
  const auto fetch = [&](int round) {
    if (round < tile.rounds()) tile.fetch(round);
    commit_copies();
  };
  for (int round = 0; round < T::stages - 1; ++round) fetch(round);
  for (int round = 0; round < tile.rounds(); ++round) {
    if constexpr (T::widens) tile.load_scales(round);
    wait_for_copies<T::stages - 2>();
    __syncthreads();  // this round's stage has landed, and the last round's has been read
    fetch(round + T::stages - 1);
    tile.multiply(round);
  }
  __syncthreads();  // the ring has been read, and may become the sums
  tile.store();
}

template <class T>
void launch(const Gemm& gemm, const TensorView& out, cudaStream_t stream) {
  const auto kernel = gemm.x.elements.dtype == DType::bf16 ? mma_gemm_kernel<DType::bf16, T>
                                                           : mma_gemm_kernel<DType::f16, T>;
  constexpr int bytes = sizeof(typename T::Shared);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "ops.linear");
  const bool has_experts = gemm.groups.list != nullptr;
  const Params params{.gemm = gemm,
                      .out = out,
                      .row_blocks = ceil_div(gemm.weights.outputs, T::rows),
                      .token_blocks = has_experts ? ceil_div(gemm.groups.max_rows, T::tokens) : 1};
  const int blocks =
      (has_experts ? gemm.groups.max_count : 1) * params.token_blocks * params.row_blocks;
  kernel<<<blocks, T::threads, bytes, stream>>>(params);
}

template <bool Widens>
void launch_groups(const Gemm& gemm, const TensorView& out, cudaStream_t stream) {
  if (gemm.groups.max_rows <= FewTokens<Widens>::tokens)
    return launch<FewTokens<Widens>>(gemm, out, stream);
  launch<LargeGroups<Widens>>(gemm, out, stream);
}

}  // namespace

void multiply_by_mma(const Gemm& gemm, const TensorView& out, cudaStream_t stream) {
  if (gemm.weights.method == Method::plain) return launch_groups<false>(gemm, out, stream);
  if (gemm.groups.list != nullptr) return launch_groups<true>(gemm, out, stream);
  if (gemm.x.rows() <= FewTokens<true>::tokens) return launch<FewTokens<true>>(gemm, out, stream);
  launch<SomeTokens>(gemm, out, stream);
}

}  // namespace octavo::ops::cuda
