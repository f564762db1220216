#pragma once

// What the producer and the consumers of a wide tile share.

#include "attention/cuda/queries.cuh"
#include "attention/cuda/sm90/ptx.cuh"
#include "octavo/attention.h"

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

  __device__ __forceinline__ Cursor next() const {
    return stage + 1 == Stages ? Cursor{0, lap ^ 1} : Cursor{stage + 1, lap};
  }
};

/// Queries rounded to e4m3, for products over keys that then need no widening.
template <int HeadDim>
struct Fp8QueryTile {
  using Layout = TileLayout<consumer_rows, HeadDim>;

  alignas(128) std::byte rows[Layout::bytes];
  float scales[consumer_rows];

  __device__ __forceinline__ void fill(const Task& task,
                                       const QueryRows<HeadDim, consumer_rows>& queries) {
    const auto round = [](std::uint32_t low, std::uint32_t high) {
      return __nv_fp8x4_e4m3(bits_as<__half2>(low), bits_as<__half2>(high)).__x;
    };
    queries.template convert<DType::f16, 7>(task, 1, scales, [&](int row, int unit, uint4 words) {
      *reinterpret_cast<uint2*>(rows + Layout::offset(row, unit / 2) + unit % 2 * 8) = {
          round(words.x, words.y), round(words.z, words.w)};
    });
  }
};

/// Tiles of K or of V, on their way from a cache of `Stored` to products in `Used`.
template <DType Stored, DType Used, int Keys, int HeadDim, int Stages>
struct Ring {
  static constexpr DType stored = Stored;
  static constexpr DType used = Used;
  static constexpr bool widens = Stored != Used;
  static constexpr int stages = Stages;
  using StoredLayout = TileLayout<Keys, HeadDim * size_of(Stored)>;
  using Layout = TileLayout<Keys, HeadDim * size_of(Used)>;

  /// Past the stages lies the landing, where a tile waits to be widened.
  alignas(1024) std::byte memory[Stages * Layout::bytes + (widens ? StoredLayout::bytes : 0)];

  __device__ __forceinline__ std::byte* stage(int index) { return memory + index * Layout::bytes; }
  __device__ __forceinline__ std::byte* landing() { return stage(Stages); }
};

/// The shapes and the shared memory of a wide tile.
template <DType Format, int HeadDim, Math Mode>
struct WideTile {
  static_assert(Mode == Math::exact || Format == DType::e4m3);
  static constexpr bool fast = Mode == Math::fast;
  static constexpr int head_dim = HeadDim;
  static constexpr int rows = consumers * consumer_rows;
  static constexpr int key_step = HeadDim <= 128 ? 128 : 64;
  static constexpr int stages = HeadDim <= 128 || fast ? 3 : 2;

  using Keys = Ring<Format, fast ? Format : math_type(Format), key_step, HeadDim,
                    size_of(Format) == 1 && !fast ? 2 : stages>;
  using Values = Ring<Format, math_type(Format), key_step, HeadDim, stages>;
  using Queries = std::conditional_t<fast, Fp8QueryTile<HeadDim>,
                                     QueryTile<Format, HeadDim, consumer_rows, HeadDim / 16>>;

  struct alignas(1024) AlignedQueries : Queries {};

  struct Shared {
    Keys keys;
    Values values;
    AlignedQueries queries[consumers];
    RingBarriers<Keys::stages> key_barriers;
    RingBarriers<Values::stages> value_barriers;
  };
};

}  // namespace octavo::attention::cuda::sm90
