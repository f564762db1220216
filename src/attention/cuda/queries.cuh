#pragma once

#include "attention/cuda/layout.h"
#include "attention/cuda/task.cuh"
#include "device/cuda/widen.cuh"

namespace octavo::attention::cuda {

/// A task's queries in a warpgroup's registers, each row spread over a few lanes. Rows and channels
/// that do not exist are zeros.
template <int HeadDim, int Rows>
class QueryRows {
 public:
  /// Starts the loads; nothing waits for them before `convert`.
  __device__ __forceinline__ explicit QueryRows(const Task& task) {
    if (task.params.fp8_queries) {
      load<uint2>(task);
    } else {
      load<uint4>(task);
    }
  }

  /// Calls `store(row, unit, words)` with each eight channels in `Math`. For FP16, a power of two
  /// first brings a row's largest element into [2^Top, 2^(Top + 1)), where BF16 converts exactly.
  /// `scales[row]` will take the row's products, with keys `key_scale` times too small, to scores
  /// in base 2.
  template <DType Math, int Top, class Store>
  __device__ __forceinline__ void convert(const Task& task, float key_scale, float (&scales)[Rows],
                                          Store store) {
    const Params& params = task.params;
    if (params.fp8_queries) widen_all();
    const float scale = params.softmax_scale * params.cache.k_scale.at(task.kv_head) *
                        (key_scale * log2_e) *
                        (params.fp8_queries ? widening_scale(DType::e4m3) : 1);
    with_16_bit_type(params.fp8_queries ? DType::f16 : params.dtype, [&](auto dtype) {
#pragma unroll
      for (int r = 0; r < thread_rows; ++r) {
        // The biased exponent of the power of two that the row is divided by.
        const int exponent =
            Math == DType::f16 ? max((__float_as_int(largest(r, dtype)) >> 23) - Top, 1) : 127;
#pragma unroll
        for (int u = 0; u < thread_units; ++u) {
          Octet octet = Octet::unpack(dtype, units_[r][u]);
#pragma unroll
          for (float& value : octet.values) value *= __int_as_float((254 - exponent) << 23);
          store(row_of(r), unit_of(u), octet.pack(Math));
        }
        // Never near 0: a masked product is -inf times this, and a bias is divided by it.
        if (unit_of(0) == 0)
          scales[row_of(r)] = fmaxf(scale * __int_as_float(exponent << 23), 0x1p-80F);
      }
    });
  }

 private:
  static constexpr int lanes = Rows < 32 ? 8 : 4;  ///< for each row
  static constexpr int thread_rows = Rows * lanes / group_threads;
  static constexpr int thread_units = HeadDim / Octet::size / lanes;

  __device__ __forceinline__ static int row_of(int r) {
    return r * (group_threads / lanes) + thread_index() / lanes;
  }
  __device__ __forceinline__ static int unit_of(int u) {
    return u * lanes + thread_index() % lanes;
  }

  /// Each eight channels are a `Unit`, and go to the start of their place.
  template <class Unit>
  __device__ __forceinline__ void load(const Task& task) {
#pragma unroll
    for (int r = 0; r < thread_rows; ++r) {
      const Task::Place place = task.place(row_of(r));
      const auto* source = reinterpret_cast<const Unit*>(task.query(place, 0));
#pragma unroll
      for (int u = 0; u < thread_units; ++u) {
        const bool exists = place.exists && unit_of(u) * Octet::size < task.params.cache.head_dim;
        const Unit unit = exists ? source[unit_of(u)] : Unit{};
        units_[r][u] = {};
        memcpy(&units_[r][u], &unit, sizeof(Unit));
      }
    }
  }

  __device__ __forceinline__ void widen_all() {
    constexpr auto pairs = widen<DType::e4m3, Pairing::adjacent>;
#pragma unroll
    for (int i = 0; i < thread_rows * thread_units; ++i) {
      uint4& unit = units_[i / thread_units][i % thread_units];
      const uint2 low = pairs(unit.x), high = pairs(unit.y);
      unit = {low.x, low.y, high.x, high.y};
    }
  }

  /// A row's largest magnitude. Magnitudes in FP16 have the order of the same bits in BF16.
  __device__ __forceinline__ float largest(int r, DType dtype) const {
    __nv_bfloat162 pair = {};
#pragma unroll
    for (const uint4& unit : units_[r]) {
      const auto magnitude = [](std::uint32_t word) {
        return __habs2(bits_as<__nv_bfloat162>(word));
      };
      pair = __hmax2(pair, __hmax2(__hmax2(magnitude(unit.x), magnitude(unit.y)),
                                   __hmax2(magnitude(unit.z), magnitude(unit.w))));
    }
#pragma unroll
    for (int bit = 1; bit < lanes; bit *= 2)
      pair = __hmax2(pair, __shfl_xor_sync(all_lanes, pair, bit));
    const float2 both = unpack_pair(dtype, bits_as<std::uint32_t>(pair));
    return fmaxf(both.x, both.y);
  }

  uint4 units_[thread_rows][thread_units];
};

/// A task's queries in shared memory, in the 16-bit type of the products over a cache of `Format`.
/// Widening parts each 16 FP8 channels of K into two units, `Gap` units apart.
template <DType Format, int HeadDim, int Rows, int Gap = 1>
struct QueryTile {
  using Layout = TileLayout<Rows, 2 * HeadDim>;

  alignas(128) std::byte rows[Layout::bytes];
  float scales[Rows];

  __device__ __forceinline__ void fill(const Task& task, QueryRows<HeadDim, Rows> queries) {
    queries.template convert<math_type(Format), 14>(
        task, widening_scale(Format), scales,
        [&](int row, int unit, uint4 words) { store(row, unit, words); });
  }

 private:
  /// Of every four FP8 channels of K, two go to the first unit and two to the second.
  /// The order of a sum's terms is free, so Q's channels are permuted to match.
  __device__ __forceinline__ void store(int row, int unit, uint4 words) {
    if constexpr (size_of(Format) == 2) {
      *reinterpret_cast<uint4*>(rows + Layout::offset(row, unit)) = words;
    } else {
      const int low = Gap == 1 ? unit & ~1 : unit / 2;
      std::byte* side = rows + unit % 2 * sizeof(uint2);
      *reinterpret_cast<uint2*>(side + Layout::offset(row, low)) = {words.x, words.z};
      *reinterpret_cast<uint2*>(side + Layout::offset(row, low + Gap)) = {words.y, words.w};
    }
  }
};

}  // namespace octavo::attention::cuda
