#pragma once

// Up to 16 rows against many keys, at the speed of memory.
//
// The warps take turns at runs of 16 keys, each with a ring and a softmax of its own, so the loop
// has no barrier between warps. Keys are on the M side of both products, Sᵀ = K Qᵀ and Oᵀ = Vᵀ Pᵀ,
// where rows come in eights and not in sixteens.
//
// A large head may be cut into slices, so that each warp's ring and sums stay small. Crews of warps
// then take the turns, and meet once a step to add up their scores.

#include "attention/cuda/fragments.cuh"
#include "attention/cuda/merge.cuh"
#include "attention/cuda/page_reader.cuh"
#include "attention/cuda/queries.cuh"
#include "attention/cuda/score_exchange.cuh"
#include "attention/cuda/scores.cuh"
#include "attention/cuda/softmax.cuh"
#include "device/cuda/early_start.cuh"

namespace octavo::attention::cuda {

/// Computed by one warpgroup.
template <DType Format, int HeadDim, Scoring Kind, int Slices = 1>
struct NarrowTile {
  static constexpr DType format = Format;
  static constexpr DType math = math_type(format);
  static constexpr int head_dim = HeadDim;
  static constexpr int warps = group_warps;
  static constexpr int crews = warps / Slices;
  static constexpr int slice_dim = head_dim / Slices;
  static constexpr int rows = 16;
  static constexpr int warp_keys = 16;
  static constexpr int key_step = crews * warp_keys;
  static constexpr int row_bytes = head_dim * size_of(format);
  static constexpr int slice_bytes = row_bytes / Slices;

  struct Stage {
    alignas(128) std::byte keys[warp_keys * slice_bytes];
    alignas(128) std::byte values[warp_keys * slice_bytes];
  };
  static constexpr int stages = (64 << 10) / (warps * sizeof(Stage));
  static_assert(stages >= 1 && (stages & (stages - 1)) == 0, "a power of two, as depths are");

  struct Shared {
    union {
      QueryTile<format, head_dim, rows> queries;
      ScoreExchange<Slices, rows / 4> exchange;
      unsigned merge_shares;
    };
    union {
      Stage rings[stages][warps];  ///< a launch may leave off the later stages
      ResultTile<head_dim, crews * rows> results;
    };
  };

  __device__ __forceinline__ static void compute(const Task& task, Shared& shared) {
    if (task.piece.rows > 8) {
      Warp<2>(task, shared).attend();
    } else {
      Warp<1>(task, shared).attend();
    }
    put_results(task, shared);
    finish_narrow_task<head_dim, rows, Kind>(task, shared.merge_shares);
  }

  /// What comes before `finish_narrow_task`, for up to `Eights` × 8 rows.
  template <int Eights>
  __device__ __forceinline__ static void attend(const Task& task, Shared& shared) {
    Warp<Eights>(task, shared).attend();
    put_results(task, shared);
  }

 private:
  __device__ __forceinline__ static void put_results(const Task& task, Shared& shared) {
    sync_group();  // every warp's results are written
    Delivery<head_dim, rows, Kind>(task, task.params.narrow).put_all([&](int row, int channel) {
      State<1> states[crews];
#pragma unroll
      for (int crew = 0; crew < crews; ++crew)
        states[crew] = shared.results.at(crew * rows + row, channel);
      Merger<1> merger;
      merger.add(states);
      return merger.finish();
    });
  }

  /// One warp's part, for `Eights` × 8 rows. A thread holds two rows of each eight, two keys of
  /// each run, and two channels of each 16 in its slice.
  template <int Eights>
  class Warp {
   public:
    __device__ __forceinline__ Warp(const Task& task, Shared& shared)
        : task_(task),
          shared_(shared),
          pages_(task, place_.crew * warp_keys, key_step, place_.slice * slice_bytes) {}

    __device__ __forceinline__ void attend() {
      await_previous_kernel();
      const QueryRows<head_dim, rows> queries(task_);
      for (int stage = 0; stage < depth_; ++stage) {
        fetch_keys(ring(stage));
        fetch_values(ring(stage));
      }
      share(queries);
      Rows softmax([&](int r) { return shared_.queries.scales[row_of(r)]; });
      if constexpr (Slices > 1) sync_group();  // the exchange takes the place of the queries

      // Crews share the exchange's barrier, so all take as many steps as the first. Keys past the
      // piece's end are masked.
      const int first = task_.piece.keys.begin + place_.crew * warp_keys;
      const int end = task_.piece.keys.end + (Slices > 1 ? place_.crew * warp_keys : 0);
      const KeyRange plain = task_.plain_keys<Kind>(0, rows);
      for (int key = first, stage = 0, side = 0; key < end; key += key_step, side ^= 1) {
        Scores scores = {};
        await_oldest();
        score(ring(stage), scores);
        fetch_keys(ring(stage));
        shared_.exchange.add_up(scores, place_, side);
        if (key < plain.begin || key + warp_keys > plain.end) {
          shape_scores<Kind, 1>(scores, softmax.scales, task_, row_of, key + lane_index() / 4);
        }
        softmax.weigh(scores);
        await_oldest();
        accumulate(ring(stage), scores, softmax);
        fetch_values(ring(stage));
        stage = stage + 1 == depth_ ? 0 : stage + 1;
      }

      wait_for_copies<0>();
      sync_group();  // the results take the place of every warp's ring
      store(softmax);
    }

   private:
    static constexpr bool holds_queries = slice_dim <= 128;  ///< else the sums need the registers
    static_assert(holds_queries || Slices == 1, "the exchange overwrites the queries");
    using Scores = float[2 * Eights][2];
    using Rows = Softmax<2 * Eights, slice_dim / 8, 0b11100>;
    using Reader = TileReader<format, slice_dim, warp_keys>;

    __device__ __forceinline__ static int row_of(int r) {
      return r / 2 * 8 + lane_index() % 4 * 2 + r % 2;
    }

    __device__ __forceinline__ Stage& ring(int stage) const { return shared_.rings[stage][warp_]; }

    // K and V are separate groups of copies, so each is fetched again as soon as it has been read.
    __device__ __forceinline__ void fetch_keys(Stage& stage) {
      pages_.advance();
      fetch(Half::k, stage.keys);
    }

    __device__ __forceinline__ void fetch_values(Stage& stage) { fetch(Half::v, stage.values); }

    __device__ __forceinline__ void fetch(Half half, std::byte* tile) {
      __syncwarp();  // every lane has read what is overwritten
      pages_.copy(half, shared_address(tile));
      commit_copies();
    }

    /// A wait takes only a constant, so this waits for each depth down to the task's. Only the
    /// smallest rows have deep rings, and a step of theirs is too short for that many branches.
    template <int Depth = stages>
    __device__ __forceinline__ void await_oldest() const {
      constexpr bool is_deep = Depth >= 8;
      if constexpr (is_deep) {
        if (depth_ == Depth) {
          wait_for_copies<2 * Depth - 1>();
          return __syncwarp();
        }
      } else if (depth_ <= Depth) {
        wait_for_copies<2 * Depth - 1>();
      }
      if constexpr (Depth > 1) {
        await_oldest<Depth / 2>();
      } else {
        __syncwarp();  // the other lanes' copies have landed too
      }
    }

    __device__ __forceinline__ void share(const QueryRows<head_dim, rows>& queries) {
      shared_.queries.fill(task_, queries);
      sync_group();  // the queries are written
      if constexpr (holds_queries) {
#pragma unroll
        for (int c = 0; c < slice_dim / 16; ++c) queries_[c] = read_query(c);
      }
    }

    __device__ __forceinline__ Fragment read_query(int c) const {
      using Slice = TileReader<math, slice_dim, rows>;
      const Slice tile{shared_address(shared_.queries.rows) + place_.slice * Slice::Layout::bytes};
      return tile.template by_channels<Side::b>(0, 16 * c);
    }

    __device__ __forceinline__ void score(const Stage& stage, Scores& scores) const {
      const Reader tile{shared_address(stage.keys)};
#pragma unroll
      for (int c = 0; c < slice_dim / 16; ++c) {
        const Fragment keys = tile.template by_channels<Side::a>(0, 16 * c);
        const Fragment queries = holds_queries ? queries_[c] : read_query(c);
#pragma unroll
        for (int r = 0; r < 2 * Eights; r += 2) {
          multiply_add<math>(keys, queries[r], queries[r + 1], scores[r][0], scores[r + 1][0],
                             scores[r][1], scores[r + 1][1]);
        }
      }
    }

    __device__ __forceinline__ static void accumulate(const Stage& stage, const Scores& weights,
                                                      Rows& softmax) {
      std::uint32_t words[2 * Eights];
#pragma unroll
      for (int i = 0; i < 2 * Eights; ++i) {
        words[i] = transpose_matrix(pack_pair(math, weights[i & ~1][i % 2], weights[i | 1][i % 2]));
      }
      const Reader tile{shared_address(stage.values)};
      auto& sums = softmax.sums;
#pragma unroll
      for (int c = 0; c < slice_dim / 8; c += 2) {
        const Fragment values = tile.template by_rows<Side::a>(0, 8 * c);
#pragma unroll
        for (int r = 0; r < 2 * Eights; r += 2) {
          multiply_add<math>(values, words[r], words[r + 1], sums[r][c], sums[r + 1][c],
                             sums[r][c + 1], sums[r + 1][c + 1]);
        }
      }
    }

    __device__ __forceinline__ void store(Rows& softmax) const {
      const float scale = task_.params.cache.v_scale.at(task_.kv_head) * widening_scale(format);
#pragma unroll
      for (int r = 0; r < 2 * Eights; ++r) {
        const int row = place_.crew * rows + row_of(r);
        const float log_sum = softmax.finish(r, scale);
        if (place_.slice == 0 && lane_index() < 4) shared_.results.log_sums[row] = log_sum;
#pragma unroll
        for (int c = 0; c < slice_dim / 8; ++c) {
          const int channel = value_channel(size_of(format) == 1, c % 2, lane_index() / 4);
          shared_.results.means[row][place_.slice * slice_dim + c / 2 * 16 + channel] =
              softmax.sums[r][c];
        }
      }
    }

    const Task& task_;
    Shared& shared_;
    const int warp_ = warp_index();
    const WarpPlace<Slices> place_{warp_};
    /// The stages in use.
    const int depth_ =
        min(min(max(int{task_.piece.depth}, task_.params.least_depth), task_.params.stages.narrow),
            stages);
    PageReader<typename Reader::Layout, warp_keys, Reuse::unlikely> pages_;
    Fragment queries_[slice_dim / 16];
  };
};

}  // namespace octavo::attention::cuda
