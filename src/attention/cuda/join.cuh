#pragma once

// The end of a cascade: a row's levels are computed by different tiles, and whichever is done last
// joins them.

#include <algorithm>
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

/// What each of a row's levels counts for.
struct LevelWeights {
  static constexpr int most = Level::most + 1;

  /// `log_sums` are natural, and -inf for the levels that the row does not have.
  __device__ __forceinline__ explicit LevelWeights(const float (&log_sums)[most]) {
    float peak = -3e38F;
#pragma unroll
    for (const float each : log_sums) peak = fmaxf(peak, each);
    float total = 0;
#pragma unroll
    for (int i = 0; i < most; ++i) total += of[i] = __expf(log_sums[i] - peak);
    const float inverse = total == 0 ? 0 : __fdividef(1, total);
#pragma unroll
    for (float& weight : of) weight *= inverse;
    log_sum = peak + __logf(total);
  }

  /// Of the same eight channels in each level.
  __device__ __forceinline__ uint4 mean_of(const uint4 (&words)[most], DType dtype) const {
    Octet sums = {};
#pragma unroll
    for (int i = 0; i < most; ++i) {
      const Octet part = Octet::unpack(dtype, words[i]);
#pragma unroll
      for (int c = 0; c < Octet::size; ++c) sums[c] += of[i] * part[c];
    }
    return sums.pack(dtype);
  }

  float of[most];
  float log_sum;
};

/// Joins the `count` results of a row, in every `Lanes`-th octet from `lane` on. A thread reads
/// `Batch` octets of every level, and their LSEs, before it waits for any.
template <int Lanes, int Batch>
__device__ __forceinline__ void join_row(const Params& params, Task::Place place, int count,
                                         int lane) {
  constexpr int most = LevelWeights::most;
  const Results::Row joined = params.results.row(place.token, place.head);
  const int end = params.cache.head_dim / Octet::size;
#pragma unroll 1
  for (int first = lane; first < end; first += Batch * Lanes) {
    float log_sums[most];
    uint4 words[Batch][most];
#pragma unroll
    for (int i = 0; i < most; ++i) {
      const Results::Row level = params.levels.row(i, place.token, place.head);
      log_sums[i] = i < count ? __ldcg(level.lse) : -INFINITY;
#pragma unroll
      for (int b = 0; b < Batch; ++b) {
        const int octet = first + b * Lanes;
        words[b][i] = i < count && octet < end ? __ldcg(reinterpret_cast<uint4*>(level.out) + octet)
                                               : uint4{};
      }
    }
    const LevelWeights weights(log_sums);
    with_16_bit_type(params.dtype, [&](auto dtype) {
#pragma unroll
      for (int b = 0; b < Batch; ++b) {
        const int octet = first + b * Lanes;
        if (octet < end)
          reinterpret_cast<uint4*>(joined.out)[octet] = weights.mean_of(words[b], dtype);
      }
    });
    if (first == 0 && joined.lse != nullptr) *joined.lse = weights.log_sum;
  }
}

/// For a warpgroup that has written the results of its task, which has at most `Rows` rows.
template <int HeadDim, int Rows>
__device__ __forceinline__ void join_levels(const Task& task) {
  constexpr int lanes = group_threads / Rows;  // for each row
  const Levels& levels = task.params.levels;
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
  if (count > 0)
    join_row<lanes, std::min(HeadDim / Octet::size / lanes, 4)>(task.params, place, count, lane);
  __syncwarp();  // the barriers that follow need whole warps
}

}  // namespace octavo::attention::cuda
