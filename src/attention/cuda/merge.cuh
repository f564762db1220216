#pragma once

// From the results of a block's warps to the output: directly, or by way of the other splits.

#include <cmath>

#include "attention/cuda/task.cuh"

namespace octavo::attention::cuda {

/// Four channels of one row's attention over some of its keys.
struct State {
  float4 mean = {};
  float log_sum = -INFINITY;  ///< base 2
};

/// Folds states into one, in the order given.
class Merger {
 public:
  template <int Count>
  __device__ __forceinline__ void add(const State (&states)[Count]) {
    float peak = peak_;
#pragma unroll
    for (const State& state : states) peak = fmaxf(peak, state.log_sum);
    const float fade = fast_exp2(peak_ - peak);
    peak_ = peak;
    total_ *= fade;
    sum_ = {sum_.x * fade, sum_.y * fade, sum_.z * fade, sum_.w * fade};
#pragma unroll
    for (const State& state : states) {
      const float weight = fast_exp2(state.log_sum - peak);
      total_ += weight;
      sum_ = {fmaf(weight, state.mean.x, sum_.x), fmaf(weight, state.mean.y, sum_.y),
              fmaf(weight, state.mean.z, sum_.z), fmaf(weight, state.mean.w, sum_.w)};
    }
  }

  __device__ __forceinline__ State result() const {
    const float factor = total_ == 0 ? 0 : __fdividef(1, total_);
    return {{sum_.x * factor, sum_.y * factor, sum_.z * factor, sum_.w * factor},
            peak_ + __log2f(total_)};
  }

 private:
  float4 sum_ = {};
  float total_ = 0;
  float peak_ = -3e38F;
};

/// Finished rows in shared memory.
template <int HeadDim, int Rows>
struct ResultTile {
  alignas(16) float means[Rows][HeadDim + 8];  ///< padded to spread a column over the banks
  float log_sums[Rows];

  __device__ __forceinline__ State at(int row, int channel) const {
    return {*reinterpret_cast<const float4*>(&means[row][channel]), log_sums[row]};
  }
};

/// Delivers a warpgroup's rows, four channels at a time. They are part `part` of the `Parts` in a
/// tile, each of `Rows` rows.
template <int HeadDim, int Rows, int Parts = 1>
class Delivery {
 public:
  static_assert(Parts <= max_tile_parts);

  __device__ __forceinline__ Delivery(const Task& task, const Partials& partials, int part = 0)
      : task_(task), partials_(partials), part_(part) {}

  /// Hands over one of this warpgroup's own results.
  __device__ __forceinline__ void put(int row, int channel, const State& state) const {
    if (task_.piece.splits == 1) {
      store_output(row, channel, state);
    } else if (row < task_.piece.rows) {
      const int index = index_of(task_.piece.partial) * Rows + row;
      __stcg(reinterpret_cast<float4*>(partials_.values + index * HeadDim + channel), state.mean);
      if (channel == 0) __stcg(partials_.log_sums + index, state.log_sum);
    }
  }

  /// Hands over all of them, from `state_at(row, channel)`.
  template <class StateAt>
  __device__ __forceinline__ void put_all(StateAt state_at) const {
#pragma unroll(Rows > 16 ? 4 : 1)
    for (int row = own_row(); row < task_.piece.rows; row += rows_per_pass) {
      put(row, own_channel(), state_at(row, own_channel()));
    }
  }

  /// The last split of a tile to get here merges them all, in the order of their keys. To hide the
  /// latency, a thread reads `RowBatch` rows of `SplitBatch` splits at once.
  template <int RowBatch, int SplitBatch>
  __device__ __forceinline__ void finish() const {
    if (task_.piece.splits == 1 || !arrives_last()) return;
    for (int row = own_row(); row < task_.piece.rows; row += RowBatch * rows_per_pass) {
      Merger mergers[RowBatch];
      for (int split = 0; split < task_.piece.splits; split += SplitBatch) {
        State states[RowBatch][SplitBatch];
#pragma unroll
        for (int r = 0; r < RowBatch; ++r) {
#pragma unroll
          for (int s = 0; s < SplitBatch; ++s) {
            states[r][s] = load_partial(split + s, row + r * rows_per_pass);
          }
        }
#pragma unroll
        for (int r = 0; r < RowBatch; ++r) mergers[r].add(states[r]);
      }
#pragma unroll
      for (int r = 0; r < RowBatch; ++r) {
        store_output(row + r * rows_per_pass, own_channel(), mergers[r].result());
      }
    }
  }

 private:
  static constexpr int threads_per_row = HeadDim / 4;
  static constexpr int rows_per_pass = group_threads / threads_per_row;

  __device__ __forceinline__ static int own_row() { return thread_index() / threads_per_row; }
  __device__ __forceinline__ static int own_channel() {
    return thread_index() % threads_per_row * 4;
  }

  __device__ __forceinline__ int index_of(int partial) const {
    return static_cast<int>(partial * gridDim.x + blockIdx.x) * Parts + part_;
  }

  __device__ __forceinline__ void store_output(int row, int channel, const State& state) const {
    const Params& params = task_.params;
    const Task::Place place = task_.place(row);
    auto* out =
        static_cast<std::uint16_t*>(params.out.data) + params.out.offset(place.token, place.head);
    const uint2 words = {pack_pair(params.dtype, state.mean.x, state.mean.y),
                         pack_pair(params.dtype, state.mean.z, state.mean.w)};
    if (place.exists && channel < params.cache.head_dim)
      *reinterpret_cast<uint2*>(out + channel) = words;
    if (place.exists && channel == 0 && params.lse.data != nullptr) {
      static_cast<float*>(params.lse.data)[params.lse.offset(place.token, place.head)] =
          state.log_sum * 0.6931471806F;
    }
  }

  __device__ __forceinline__ State load_partial(int split, int row) const {
    if (split >= task_.piece.splits || row >= task_.piece.rows) return {};
    const int index = index_of(task_.piece.first_partial + split) * Rows + row;
    const float* mean = partials_.values + index * HeadDim + own_channel();
    return {__ldcg(reinterpret_cast<const float4*>(mean)), __ldcg(partials_.log_sums + index)};
  }

  /// Counts this split as done. The count wraps to 0, ready for the next launch.
  __device__ __forceinline__ bool arrives_last() const {
    sync_group();  // the whole warpgroup's partial results are written
    const unsigned others = task_.piece.splits - 1;
    const bool last =
        thread_index() == 0 &&
        count_arrival(partials_.arrivals + index_of(task_.piece.first_partial), others) == others;
    return sync_group_any(last);  // and so, if it is the last, are all the other splits'
  }

  const Task& task_;
  const Partials& partials_;
  int part_;
};

}  // namespace octavo::attention::cuda
