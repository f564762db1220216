#pragma once

// From the results of a block's warps to the output: directly, or by way of the other splits.

#include <cmath>

#include "attention/cuda/arrivals.cuh"
#include "attention/cuda/join.cuh"
#include "attention/cuda/layout.h"
#include "attention/cuda/task.cuh"

namespace octavo::attention::cuda {

/// Attention over some of a row's keys, for `Count` fours of its channels.
template <int Count>
struct State {
  float4 means[Count];
  float log_sum;  ///< base 2

  __device__ __forceinline__ static State empty() { return {{}, -INFINITY}; }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (float4& mean : means) {
      mean = {mean.x * factor, mean.y * factor, mean.z * factor, mean.w * factor};
    }
  }

  /// That of the lane `distance` away. The whole warp must call it.
  __device__ __forceinline__ State across(int distance) const {
    const auto other = [&](float own) { return __shfl_xor_sync(all_lanes, own, distance); };
    State state{{}, other(log_sum)};
#pragma unroll
    for (int i = 0; i < Count; ++i)
      state.means[i] = {other(means[i].x), other(means[i].y), other(means[i].z), other(means[i].w)};
    return state;
  }

  /// Counts in one more key, whose value is 0.
  __device__ __forceinline__ void add_sink(float score) {
    if (score == -INFINITY) return;
    const float peak = fmaxf(log_sum, score);
    const float own = fast_exp2(log_sum - peak);
    const float total = own + fast_exp2(score - peak);
    scale(__fdividef(own, total));
    log_sum = peak + __log2f(total);
  }
};

/// The four channels from `first_delivered_channel` on, given a lane's sums for a fragment of V in
/// the order of `value_channel`. The whole warp must call it.
template <bool Fp8>
__device__ __forceinline__ float4 delivered_channels(const float* own) {
  if constexpr (Fp8) {
    return {own[0], own[2], own[1], own[3]};
  } else {
    const bool odd = lane_index() % 2 == 1;
    const float first = __shfl_xor_sync(all_lanes, odd ? own[0] : own[2], 1);
    const float second = __shfl_xor_sync(all_lanes, odd ? own[1] : own[3], 1);
    return odd ? float4{first, second, own[2], own[3]} : float4{own[0], own[1], first, second};
  }
}

/// Folds states into one, in the order given.
template <int Count>
class Merger {
 public:
  template <int Batch>
  __device__ __forceinline__ void add(const State<Count> (&states)[Batch]) {
    float peak = peak_;
#pragma unroll
    for (const auto& state : states) peak = fmaxf(peak, state.log_sum);
    const float fade = fast_exp2(peak_ - peak);
    peak_ = peak;
    total_ *= fade;
    sums_.scale(fade);
#pragma unroll
    for (const auto& state : states) {
      const float weight = fast_exp2(state.log_sum - peak);
      total_ += weight;
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const float4 mean = state.means[i];
        float4& sum = sums_.means[i];
        sum = {fmaf(weight, mean.x, sum.x), fmaf(weight, mean.y, sum.y),
               fmaf(weight, mean.z, sum.z), fmaf(weight, mean.w, sum.w)};
      }
    }
  }

  __device__ __forceinline__ State<Count> finish() {
    sums_.scale(total_ == 0 ? 0 : __fdividef(1, total_));
    sums_.log_sum = peak_ + __log2f(total_);
    return sums_;
  }

 private:
  State<Count> sums_ = State<Count>::empty();
  float total_ = 0;
  float peak_ = -3e38F;
};

/// Finished rows in shared memory.
template <int HeadDim, int Rows>
struct ResultTile {
  alignas(16) float means[Rows][HeadDim + 8];  ///< padded to spread a column over the banks
  float log_sums[Rows];

  __device__ __forceinline__ State<1> at(int row, int channel) const {
    return {{*reinterpret_cast<const float4*>(&means[row][channel])}, log_sums[row]};
  }
};

/// Delivers a warpgroup's rows, four channels at a time. They are part `part` of the `Parts` in a
/// tile, each of `Rows` rows.
template <int HeadDim, int Rows, Scoring Kind, int Parts = 1>
class Delivery {
 public:
  static_assert(Parts <= max_tile_parts);

  __device__ __forceinline__ Delivery(const Task& task, const Partials& partials, int part = 0)
      : task_(task), partials_(partials), part_(part) {}

  /// Hands over this thread's share of one row: `Count` fours, spread evenly over `Span` channels,
  /// from `channel` on.
  template <int Span = HeadDim, int Count>
  __device__ __forceinline__ void put(int row, int channel, const State<Count>& state) const {
    if (task_.piece.splits == 1) {
      store_output<Span>(row, channel, state);
    } else if (row < task_.piece.rows) {
      store_partial<Span>(row, channel, state);
    }
  }

  /// Hands over all rows, four channels at a time, from `state_at(row, channel)`.
  template <class StateAt>
  __device__ __forceinline__ void put_all(StateAt state_at) const {
    for_each_share<1>([&](int row, int channel) { put(row, channel, state_at(row, channel)); });
  }

  /// The last split of a tile to get here merges them all, in the order of their keys. To hide the
  /// latency, a thread reads `Count` fours of `Batch` splits at once. Returns whether the tile's
  /// results are now written, by this warpgroup.
  template <int Count, int Batch>
  __device__ __forceinline__ bool finish() const {
    if (task_.piece.splits == 1) return true;
    if (!arrives_last()) return false;
    for_each_share<Count>([&](int row, int channel) {
      store_output<HeadDim>(row, channel, merge_splits<Count, Batch>(0, 1, row, channel));
    });
    return true;
  }

  /// Must follow a `finish` that returned true.
  __device__ __forceinline__ void join() const {
    if (task_.piece.level.is_cascaded()) join_levels<Rows>(task_);
  }

  /// `finish` for a tile of many splits, outside a cascade, of which the last few each merge some
  /// channels. A warp takes 32 channels of a row at a time, and its quarters take turns at the
  /// splits. `message` is a word of shared memory that is no longer read.
  __device__ __forceinline__ void finish_together(unsigned& message) const {
    constexpr int quarter = warp_size / 4;
    constexpr int row_runs = HeadDim / (4 * quarter);
    const int runs = task_.piece.rows * row_runs;
    const int shares =
        min(min(ceil_div(runs, group_warps), task_.piece.splits / 2), SharedMerge::max_shares);
    sync_group();  // the whole warpgroup's partial results are written
    if (thread_index() == 0) message = SharedMerge(arrivals(), task_.piece.splits).arrive(shares);
    sync_group();  // the message is written, and if it names a share, so are all partial results
    for (unsigned own = message; own != 0; own &= own - 1) {
#pragma unroll 1
      for (int run = (__ffs(own) - 1) * group_warps + warp_index(); run < runs;
           run += shares * group_warps) {
        const int row = run / row_runs;
        const int channel = (run % row_runs * quarter + lane_index() % quarter) * 4;
        State<1> state = merge_splits<1, 16>(lane_index() / quarter, 4, row, channel);
#pragma unroll
        for (int distance = quarter; distance < warp_size; distance *= 2) {
          Merger<1> merger;
          merger.add({state, state.across(distance)});
          state = merger.finish();
        }
        if (lane_index() < quarter) store_output<HeadDim>(row, channel, state);
      }
    }
  }

 private:
  /// Every `stride`-th split from `first` on.
  template <int Count, int Batch>
  __device__ __forceinline__ State<Count> merge_splits(int first, int stride, int row,
                                                       int channel) const {
    Merger<Count> merger;
    for (int split = first; split < task_.piece.splits; split += Batch * stride) {
      State<Count> states[Batch];
#pragma unroll
      for (int s = 0; s < Batch; ++s)
        states[s] = load_partial<Count>(split + s * stride, row, channel);
      merger.add(states);
    }
    return merger.finish();
  }

  __device__ __forceinline__ unsigned* arrivals() const {
    return partials_.arrivals + index_of(task_.piece.first_partial);
  }

  /// Deals the rows out: calls `visit(row, channel)` for `Count` fours, spread evenly over the row.
  template <int Count, class Visit>
  __device__ __forceinline__ void for_each_share(Visit visit) const {
    constexpr int threads_per_row = HeadDim / 4 / Count;
#pragma unroll 1
    for (int row = thread_index() / threads_per_row; row < task_.piece.rows;
         row += group_threads / threads_per_row) {
      visit(row, thread_index() % threads_per_row * 4);
    }
  }

  __device__ __forceinline__ int index_of(int partial) const {
    return static_cast<int>(partial * gridDim.x + blockIdx.x) * Parts + part_;
  }

  template <int Span, int Count>
  __device__ __forceinline__ void store_partial(int row, int channel,
                                                const State<Count>& state) const {
    const int index = index_of(task_.piece.partial) * Rows + row;
    auto* target = reinterpret_cast<float4*>(partials_.values + index * HeadDim + channel);
#pragma unroll
    for (int i = 0; i < Count; ++i) __stcg(target + i * Span / Count / 4, state.means[i]);
    if (channel == 0) __stcg(partials_.log_sums + index, state.log_sum);
  }

  template <int Count>
  __device__ __forceinline__ State<Count> load_partial(int split, int row, int channel) const {
    auto state = State<Count>::empty();
    if (split >= task_.piece.splits) return state;
    const int index = index_of(task_.piece.first_partial + split) * Rows + row;
    const auto* source =
        reinterpret_cast<const float4*>(partials_.values + index * HeadDim + channel);
#pragma unroll
    for (int i = 0; i < Count; ++i) state.means[i] = __ldcg(source + i * HeadDim / Count / 4);
    state.log_sum = __ldcg(partials_.log_sums + index);
    return state;
  }

  template <int Span, int Count>
  __device__ __forceinline__ void store_output(int row, int channel, State<Count> state) const {
    constexpr int stride = Span / Count;
    const Params& params = task_.params;
    const Task::Place place = task_.place(row);
    if (!place.exists) return;
    const Level level = task_.piece.level;
    const auto& sinks = params.scores.sinks;
    if (Kind == Scoring::general && sinks.data != nullptr && !level.is_run()) {
      state.add_sink(static_cast<const float*>(sinks.data)[sinks.offset(0, place.head)] * log2_e);
    }
    const Results& results = level.is_cascaded() ? params.levels.results : params.results;
    const int token = place.token + level.index() * params.levels.tokens;
    auto* out = static_cast<std::uint16_t*>(results.out.data) +
                results.out.offset(token, place.head) + channel;
    with_16_bit_type(params.dtype, [&](auto dtype) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const float4 mean = state.means[i];
        const uint2 words = {pack_pair(dtype, mean.x, mean.y), pack_pair(dtype, mean.z, mean.w)};
        if (i * stride < params.cache.head_dim - channel)
          *reinterpret_cast<uint2*>(out + i * stride) = words;
      }
    });
    if (channel == 0 && results.lse.data != nullptr) {
      static_cast<float*>(results.lse.data)[results.lse.offset(token, place.head)] =
          state.log_sum * (1 / log2_e);
    }
  }

  /// Counts this split as done. The count wraps to 0, ready for the next launch.
  __device__ __forceinline__ bool arrives_last() const {
    sync_group();  // the whole warpgroup's partial results are written
    const unsigned others = task_.piece.splits - 1;
    const bool last = thread_index() == 0 && count_arrival(arrivals(), others) == others;
    return sync_group_any(last);  // and so, if it is the last, are all the other splits'
  }

  const Task& task_;
  const Partials& partials_;
  int part_;
};

}  // namespace octavo::attention::cuda
