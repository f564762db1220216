#pragma once

// The end of a cascade: a row's levels are computed by different tiles, and whichever is done last
// joins them.

#include <cmath>

#include "attention/cuda/arrivals.cuh"
#include "attention/cuda/task.cuh"
#include "device/cuda/elements.cuh"

namespace octavo::attention::cuda {

/// For one thread of a row whose result at this level is written. Returns how many results the row
/// has if they are all there, and else 0.
///
/// Only the row's own tile knows that number. So runs count themselves in the word's low half, and
/// the own tile says in the high half how many it expects.
__device__ __forceinline__ int arrive_at_row(unsigned* word, Level level) {
  const unsigned own = level.is_run() ? 1 : level.runs() << 16;
  const unsigned arrived = add_arrival(word, own) + own;
  if (arrived >> 16 != (arrived & 0xffff)) return 0;
  *word = 0;
  return static_cast<int>(arrived >> 16) + 1;
}

/// For a warpgroup that has written the results of its task, which has at most `Rows` rows.
template <int Rows>
__device__ __forceinline__ void join_levels(const Task& task) {
  constexpr int lanes = group_threads / Rows;  // for each row
  constexpr int most = Level::most + 1;
  const Params& params = task.params;
  const Levels& levels = params.levels;
  const Task::Place place = task.place(thread_index() / lanes);
  const int lane = thread_index() % lanes;

  sync_group();  // the whole warpgroup's results are written
  int count = 0;
  if (place.exists && lane == 0) {
    count = arrive_at_row(levels.arrivals + levels.results.lse.offset(place.token, place.head),
                          task.piece.level);
  }
  __syncwarp();  // and so, for a row that has a count, are those of all its levels
  count = __shfl_sync(all_lanes, count, 0, lanes);

  const auto offset_in = [&](const cuda::Rows& rows, int level) {
    return rows.offset(level * levels.tokens + place.token, place.head);
  };
  const auto* lse = static_cast<const float*>(levels.results.lse.data);
  float weights[most];
  float peak = -3e38F;
#pragma unroll
  for (int i = 0; i < most; ++i) {
    weights[i] = i < count ? __ldcg(lse + offset_in(levels.results.lse, i)) : -INFINITY;
    peak = fmaxf(peak, weights[i]);
  }
  float total = 0;
#pragma unroll
  for (float& weight : weights) total += weight = __expf(weight - peak);
  const float inverse = total == 0 ? 0 : __fdividef(1, total);

  const auto* parts = static_cast<const std::uint16_t*>(levels.results.out.data);
  auto* out = static_cast<std::uint16_t*>(params.results.out.data) +
              params.results.out.offset(place.token, place.head);
  const int end = count > 0 ? params.cache.head_dim : 0;
#pragma unroll 2
  for (int channel = lane * Octet::size; channel < end; channel += lanes * Octet::size) {
    Octet sums = {};
#pragma unroll
    for (int i = 0; i < most; ++i) {
      const auto* source =
          reinterpret_cast<const uint4*>(parts + offset_in(levels.results.out, i) + channel);
      const Octet part = Octet::unpack(params.dtype, i < count ? __ldcg(source) : uint4{});
#pragma unroll
      for (int c = 0; c < Octet::size; ++c) sums.values[c] += weights[i] * inverse * part.values[c];
    }
    *reinterpret_cast<uint4*>(out + channel) = sums.pack(params.dtype);
  }
  if (count > 0 && lane == 0 && params.results.lse.data != nullptr) {
    static_cast<float*>(
        params.results.lse.data)[params.results.lse.offset(place.token, place.head)] =
        peak + __logf(total);
  }
  __syncwarp();  // the barriers that follow need whole warps
}

}  // namespace octavo::attention::cuda
