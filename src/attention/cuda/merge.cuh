#pragma once

// From the results of a block's warps to the output: directly, or by way of the other splits.

#include <cmath>

#include "attention/cuda/arrivals.cuh"
#include "attention/cuda/join.cuh"
#include "attention/cuda/layout.h"
#include "attention/cuda/state.cuh"
#include "attention/cuda/task.cuh"

namespace octavo::attention::cuda {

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

/// Finished rows in shared memory.
template <int HeadDim, int Rows>
struct ResultTile {
  alignas(16) float means[Rows][HeadDim + 8];  ///< padded to spread a column over the banks
  float log_sums[Rows];

  __device__ __forceinline__ State<1> at(int row, int channel) const {
    return {{*reinterpret_cast<const float4*>(&means[row][channel])}, log_sums[row]};
  }
};

/// Where a wide task's partial results go.
template <Scoring Kind>
__device__ __forceinline__ const Partials& wide_partials(const Task& task) {
  const bool is_spread =
      Kind == Scoring::general && task.params.has_segments && task.piece.splits > 1;
  return is_spread ? task.params.narrow : task.params.wide;
}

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
      store_partial<Span>(task_.piece.partial, row, channel, state);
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

  /// `finish` for a wide tile, which may have segments. `message` is as in `finish_together`.
  template <int Count, int Batch>
  __device__ __forceinline__ bool finish_wide(unsigned& message) const {
    constexpr int most_serial_splits = 12;
    if (Kind == Scoring::plain || !task_.params.has_segments) {
      if (!merges_together(most_serial_splits)) return finish<Count, Batch>();
      finish_together(message);
    } else if (task_.piece.splits == Piece::folded) {
      fold_into_earlier<Count>();
    } else if (task_.piece.splits > 1 && arrives_last()) {
      fold_splits();
    }
    return false;  // there is no cascade to join
  }

  /// Whether the tile is one for `finish_together`.
  __device__ __forceinline__ bool merges_together(int most_serial_splits) const {
    return task_.piece.splits > most_serial_splits && !task_.piece.level.is_cascaded();
  }

  /// Must follow a `finish` that returned true.
  __device__ __forceinline__ void join() const {
    if (task_.piece.level.is_cascaded()) join_levels<HeadDim, Rows>(task_);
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
          state = fold(state, state.across(distance));
        }
        if (lane_index() < quarter) store_output<HeadDim>(row, channel, state);
      }
    }
  }

 private:
  /// A row of a partial result, from some channel on.
  struct PartialRow {
    float4* means;
    float* log_sum;

    __device__ __forceinline__ PartialRow after(int steps, std::int64_t rows_a_step) const {
      return {means + steps * (HeadDim / 4) * rows_a_step, log_sum + steps * rows_a_step};
    }

    template <int Count>
    __device__ __forceinline__ State<Count> load() const {
      State<Count> state;
#pragma unroll
      for (int i = 0; i < Count; ++i) state.means[i] = __ldcg(means + i * HeadDim / Count / 4);
      state.log_sum = __ldcg(log_sum);
      return state;
    }
  };

  template <int Count>
  __device__ __forceinline__ void fold_into_earlier() const {
    const Piece& piece = task_.piece;
    const int turn = piece.keys.begin / segment_keys % 2;
    if (piece.partial == piece.first_partial + turn) return;  // it is the first segment
    sync_group();  // its results are written, and so is the fold of the earlier ones
    for_each_share<Count>([&](int row, int channel) {
      const auto state = fold(load_partial<Count>(piece.first_partial + 1 - turn, row, channel),
                              load_partial<Count>(piece.partial, row, channel));
      if (task_.has_rest) {
        store_partial<HeadDim>(piece.first_partial + turn, row, channel, state);
      } else {
        store_output<HeadDim>(row, channel, state);
      }
    });
    sync_group();  // they are read, and the next task may overwrite them
  }

  __device__ __forceinline__ void fold_splits() const {
    constexpr int batch = 8;
    for_each_share<1>([&](int row, int channel) {
      auto state = State<1>::empty();
      for (int first = 0; first < task_.piece.splits; first += batch) {
        State<1> states[batch];
#pragma unroll
        for (int s = 0; s < batch; ++s) states[s] = load_split<1>(first + s, row, channel);
#pragma unroll
        for (const State<1>& next : states) state = fold(state, next);
      }
      store_output<HeadDim>(row, channel, state);
    });
  }

  /// Every `stride`-th split from `first` on.
  template <int Count, int Batch>
  __device__ __forceinline__ State<Count> merge_splits(int first, int stride, int row,
                                                       int channel) const {
    const int distance = index_of(stride, 0) - index_of(0, 0);
    Merger<Count> merger;
    for (int split = first; split < task_.piece.splits; split += Batch * stride) {
      // Few warps merge, so their instructions count: each address takes one, from the first's.
      const PartialRow source = partial_row(task_.piece.first_partial + split, row, channel);
      const int left = task_.piece.splits - split;
      State<Count> states[Batch];
#pragma unroll
      for (int s = 0; s < Batch; ++s) {
        states[s] = s * stride < left ? source.after(s, distance).template load<Count>()
                                      : State<Count>::empty();
      }
      merger.add(states);
    }
    return merger.finish();
  }

  __device__ __forceinline__ unsigned* arrivals() const {
    return partials_.arrivals + index_of(task_.piece.first_partial) * Parts + part_;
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
    return static_cast<int>(partial * gridDim.x + blockIdx.x);
  }
  __device__ __forceinline__ int index_of(int partial, int row) const {
    // Narrow and medium tiles share their partials, and so do a wide tile's segments.
    constexpr bool has_own = Kind == Scoring::plain && Rows > medium_rows;
    return index_of(partial) * (has_own ? Parts * Rows : partials_.rows) + part_ * Rows + row;
  }

  __device__ __forceinline__ PartialRow partial_row(int partial, int row, int channel) const {
    const int index = index_of(partial, row);
    return {reinterpret_cast<float4*>(partials_.values + index * HeadDim + channel),
            partials_.log_sums + index};
  }

  template <int Span, int Count>
  __device__ __forceinline__ void store_partial(int partial, int row, int channel,
                                                const State<Count>& state) const {
    const PartialRow target = partial_row(partial, row, channel);
#pragma unroll
    for (int i = 0; i < Count; ++i) __stcg(target.means + i * Span / Count / 4, state.means[i]);
    if (channel == 0) __stcg(target.log_sum, state.log_sum);
  }

  template <int Count>
  __device__ __forceinline__ State<Count> load_split(int split, int row, int channel) const {
    if (split >= task_.piece.splits) return State<Count>::empty();
    return load_partial<Count>(task_.piece.first_partial + split, row, channel);
  }

  template <int Count>
  __device__ __forceinline__ State<Count> load_partial(int partial, int row, int channel) const {
    return partial_row(partial, row, channel).template load<Count>();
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
      state.add_sink(
          __fmul_rn(static_cast<const float*>(sinks.data)[sinks.offset(0, place.head)], log2_e));
    }
    Results::Row results = params.results.row(place.token, place.head);
    if (level.is_cascaded()) [[unlikely]] {
      results = params.levels.row(level.index(), place.token, place.head);
    }
    std::uint16_t* out = results.out + channel;
    with_16_bit_type(params.dtype, [&](auto dtype) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const float4 mean = state.means[i];
        const uint2 words = {pack_pair(dtype, mean.x, mean.y), pack_pair(dtype, mean.z, mean.w)};
        if (i * stride < params.cache.head_dim - channel)
          *reinterpret_cast<uint2*>(out + i * stride) = words;
      }
    });
    if (channel == 0 && results.lse != nullptr) *results.lse = state.log_sum * (1 / log2_e);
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

/// Ends a task from a narrow queue, of up to `Rows` rows, whose results have been put. `message` is
/// as in `finish_together`.
template <int HeadDim, int Rows, Scoring Kind>
__device__ __forceinline__ void finish_narrow_task(const Task& task, unsigned& message) {
  const Delivery<HeadDim, Rows, Kind> delivery(task, task.params.narrow);
  const bool is_medium = Rows == medium_rows && task.piece.rows > medium_rows / 2;
  const int most_serial_splits = is_medium ? 12 : 16;  // that one warpgroup merges alone
  // Each way, a thread has 16 reads in flight.
  if (delivery.merges_together(most_serial_splits)) {
    delivery.finish_together(message);
  } else if (task.piece.rows > 4 ? delivery.template finish<4, 4>()
                                 : delivery.template finish<1, 16>()) {
    delivery.join();
  }
  sync_group();  // the results are read, and the next task may overwrite them
}

}  // namespace octavo::attention::cuda
