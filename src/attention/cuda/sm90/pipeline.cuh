#pragma once

// What the producer and the consumers of a wide tile share.

#include "attention/cuda/queries.cuh"
#include "device/cuda/sm90/ptx.cuh"
#include "octavo/attention.h"

namespace octavo::attention::cuda::sm90 {

constexpr int consumers = 2;
constexpr int consumer_rows = 64;

/// The barriers of a ring of tiles. A stage is `full` once the producer has written it, and `free`
/// once both consumers have read it. Transposed values are full when their keys are.
template <int Stages>
struct RingBarriers {
  PhaseBarrier full[Stages];
  PhaseBarrier free[Stages];

  __device__ __forceinline__ void initialise() {
    for (PhaseBarrier& barrier : full) barrier.initialise(group_warps);
    for (PhaseBarrier& barrier : free) barrier.initialise(consumers * group_warps);
  }
};

/// Queries rounded to e4m3, for products over keys that then need no widening.
template <int HeadDim>
struct Fp8QueryTile {
  using Layout = TileLayout<consumer_rows, HeadDim>;

  alignas(128) std::byte rows[Layout::bytes];
  float scales[consumer_rows];

  __device__ __forceinline__ void fill(const Task& task,
                                       QueryRows<HeadDim, consumer_rows> queries) {
    const auto round = [](std::uint32_t low, std::uint32_t high) {
      return __nv_fp8x4_e4m3(bits_as<__half2>(low), bits_as<__half2>(high)).__x;
    };
    queries.template convert<DType::f16, 7>(task, 1, scales, [&](int row, int unit, uint4 words) {
      *reinterpret_cast<uint2*>(rows + Layout::offset(row, unit / 2) + unit % 2 * 8) = {
          round(words.x, words.y), round(words.z, words.w)};
    });
  }
};

/// What the producer does to a tile between the cache and the products.
enum class Change : std::uint8_t {
  none,
  widen,      ///< FP8 to FP16
  transpose,  ///< FP8 products only sum along rows, so V gets a row for each channel
};

/// A transposed V ends in this many channels of 0.25. The product then gives each of a row's four
/// lanes a quarter of the total of its weights, as they were rounded.
constexpr int total_channels = 8;

/// Tiles of K or of V, on their way from a cache of `Stored`.
template <DType Stored, Change How, int Keys, int HeadDim, int Stages, int Depth>
struct Ring {
  static constexpr DType stored = Stored;
  static constexpr DType used = How == Change::widen ? DType::f16 : Stored;
  static constexpr Change change = How;
  static constexpr int stages = Stages;
  static constexpr int depth = Depth;  ///< tiles in flight from memory
  using StoredLayout = TileLayout<Keys, HeadDim * size_of(Stored)>;
  using Layout =
      std::conditional_t<How == Change::transpose, TileLayout<HeadDim + total_channels, Keys>,
                         TileLayout<Keys, HeadDim * size_of(used)>>;

  /// Past the stages lie the landings, where tiles wait to be changed.
  alignas(1024) std::byte
      memory[Stages * Layout::bytes + (How == Change::none ? 0 : Depth * StoredLayout::bytes)];

  __device__ __forceinline__ std::byte* stage(int index) { return memory + index * Layout::bytes; }
  __device__ __forceinline__ std::byte* landing(int index) {
    return stage(Stages) + index * StoredLayout::bytes;
  }
};

/// The shapes and the shared memory of a wide tile.
template <DType Format, int HeadDim, Math Mode, Scoring Kind>
struct WideTile {
  static_assert(Mode == Math::exact || (Format == DType::e4m3 && Kind == Scoring::plain));
  static constexpr Scoring scoring = Kind;
  static constexpr bool fast = Mode == Math::fast;
  /// FP8 sums need registers of their own, which the largest heads do not leave.
  static constexpr bool fp8_sums = fast && HeadDim <= 128;
  static constexpr int head_dim = HeadDim;
  static constexpr int row_bytes = HeadDim * size_of(Format);
  static constexpr int rows = consumers * consumer_rows;
  static constexpr int key_step = HeadDim <= 128 ? 128 : 64;
  static constexpr int depth = fp8_sums ? 2 : 1;
  static constexpr int stages = HeadDim <= 128 || fast ? 3 : 2;
  static constexpr Change to_16_bits = size_of(Format) == 1 ? Change::widen : Change::none;
  static constexpr Change key_change = fast ? Change::none : to_16_bits;

  using Keys = Ring<Format, key_change, key_step, HeadDim,
                    key_change == Change::widen ? 2 : stages + depth - 1, depth>;
  using Values =
      Ring<Format, fp8_sums ? Change::transpose : to_16_bits, key_step, HeadDim, stages, depth>;
  using Queries = std::conditional_t<fast, Fp8QueryTile<HeadDim>,
                                     QueryTile<Format, HeadDim, consumer_rows, HeadDim / 16>>;

  struct alignas(1024) AlignedQueries : Queries {};

  struct Shared {
    Keys keys;
    Values values;
    AlignedQueries queries[consumers];
    RingBarriers<Keys::stages> key_barriers;
    RingBarriers<Values::stages> value_barriers;
    unsigned merge_shares[consumers];
  };
};

}  // namespace octavo::attention::cuda::sm90
