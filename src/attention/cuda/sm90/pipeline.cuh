#pragma once

// What the producer and the consumers of a wide tile share.

#include "attention/cuda/queries.cuh"
#include "attention/cuda/sm90/ptx.cuh"

namespace octavo::attention::cuda::sm90 {

constexpr int consumers = 2;
constexpr int consumer_rows = 64;

/// The barriers of a ring of tiles. A stage is `full` once the producer has written it, and `free`
/// once both consumers have read it.
template <int Stages>
struct RingBarriers {
  PhaseBarrier full[Stages];
  PhaseBarrier free[Stages];

  __device__ __forceinline__ void initialise() {
    for (PhaseBarrier& barrier : full) barrier.initialise(group_warps);
    for (PhaseBarrier& barrier : free) barrier.initialise(consumers * group_warps);
  }
};

/// A place in a ring. It carries on from one task to the next.
template <int Stages>
struct Cursor {
  int stage = 0;
  int lap = 0;  ///< its parity

  __device__ __forceinline__ void advance() {
    const bool wraps = stage + 1 == Stages;
    stage = wraps ? 0 : stage + 1;
    lap ^= wraps ? 1 : 0;
  }
};

/// Queries for products over FP8 keys, which then need no widening. Each is the sum of `Terms` e4m3
/// numbers, and two of them hold all eight bits of a BF16 number.
template <int HeadDim, int Terms>
struct Fp8QueryTile {
  using Layout = TileLayout<consumer_rows, HeadDim>;

  alignas(128) std::byte terms[Terms][Layout::bytes];  ///< the largest first
  float scales[consumer_rows];

  __device__ __forceinline__ void load(const Task& task) {
    read_queries<HeadDim>(task, scales, [&](int row, int index, Octet octet) {
      const float factor = normalise_row<7, HeadDim / Octet::size>(octet);
#pragma unroll
      for (std::byte* term : terms) {
        *reinterpret_cast<uint2*>(term + Layout::offset(row, index / 2) + index % 2 * 8) = {
            take_term(&octet[0]), take_term(&octet[4])};
      }
      return factor;
    });
  }

 private:
  /// Rounds four values to e4m3, and leaves in them what that lost.
  __device__ __forceinline__ static std::uint32_t take_term(float* values) {
    const __nv_fp8x4_e4m3 codes(make_float4(values[0], values[1], values[2], values[3]));
    const auto taken = static_cast<float4>(codes);
    values[0] -= taken.x;
    values[1] -= taken.y;
    values[2] -= taken.z;
    values[3] -= taken.w;
    return codes.__x;
  }
};

/// The shapes and the shared memory of a wide tile.
template <DType Format, int HeadDim, int QueryTerms>
struct WideTile {
  static constexpr DType format = Format;
  static constexpr bool fp8 = size_of(Format) == 1;
  static constexpr int head_dim = HeadDim;
  static constexpr int query_terms = QueryTerms;
  static constexpr int rows = consumers * consumer_rows;
  static constexpr int key_step = HeadDim <= 128 ? 128 : 64;
  static constexpr int key_stages = fp8 || HeadDim <= 128 ? 3 : 2;
  static constexpr int value_stages = fp8 ? 2 : key_stages;

  using StoredLayout = TileLayout<key_step, HeadDim * size_of(Format)>;
  using ValueLayout = TileLayout<key_step, HeadDim * 2>;
  using Queries = std::conditional_t<fp8, Fp8QueryTile<HeadDim, QueryTerms>,
                                     QueryTile<Format, HeadDim, consumer_rows>>;

  struct alignas(1024) AlignedQueries : Queries {};

  struct Shared {
    alignas(1024) std::byte keys[key_stages][StoredLayout::bytes];
    alignas(1024) std::byte values[value_stages][ValueLayout::bytes];
    /// FP8 values wait here to be widened.
    alignas(16) std::byte landing[2][fp8 ? StoredLayout::bytes : 16];
    RingBarriers<key_stages> key_ring;
    RingBarriers<value_stages> value_ring;
    AlignedQueries queries[consumers];
  };

  /// Widening sends a unit's two halves to the two halves of the row, which keeps its stores clear
  /// of each other's banks. This is the eight of a row of V in which a channel then stands.
  __host__ __device__ static constexpr int eight_of(int channel) {
    return fp8 ? channel / 16 + channel / 8 % 2 * (HeadDim / 16) : channel / 8;
  }
};

}  // namespace octavo::attention::cuda::sm90
