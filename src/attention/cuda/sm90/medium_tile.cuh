#pragma once

// 17 to 32 rows against many keys, at the speed of memory, as when drafts are verified.
//
// It stands in a queue of narrow tiles, and like them widens FP8 in registers, with the keys on the
// M side of both products. But no warp has the registers for the sums of so many rows. So each
// takes 16 of a step's keys for Sᵀ = K Qᵀ, and a quarter of the channels for Oᵀ = Vᵀ Pᵀ. P crosses
// between the warps in shared memory, where `wgmma` reads it.

#include "attention/cuda/fragments.cuh"
#include "attention/cuda/merge.cuh"
#include "attention/cuda/page_reader.cuh"
#include "attention/cuda/queries.cuh"
#include "attention/cuda/scores.cuh"
#include "attention/cuda/softmax.cuh"
#include "device/cuda/early_start.cuh"
#include "device/cuda/sm90/ptx.cuh"
#include "device/cuda/sm90/wgmma.cuh"

namespace octavo::attention::cuda::sm90 {

/// The `Peers` of a softmax whose `Rows` rows are held by the same lanes of a whole warpgroup.
template <int Rows>
struct GroupPeers {
  float parts[group_warps][Rows][warp_size];

  __device__ __forceinline__ static bool any(bool condition) { return sync_group_any(condition); }

  /// All warps combine in one order, so they agree to the bit.
  template <class Combine>
  __device__ __forceinline__ void combine(float (&values)[Rows], Combine of_two) {
    const int warp = thread_index() / warp_size;
#pragma unroll
    for (int r = 0; r < Rows; ++r) parts[warp][r][lane_index()] = values[r];
    sync_group();  // every warp's are written. The caller has a barrier before the next use
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const auto of = [&](int peer) { return parts[peer][r][lane_index()]; };
      values[r] = of_two(of_two(of(0), of(1)), of_two(of(2), of(3)));
    }
  }
};

/// Computed by one warpgroup, over an FP8 cache.
template <DType Format, int HeadDim, Scoring Kind>
class MediumTile {
 public:
  static constexpr int rows = medium_rows;
  static constexpr int warp_keys = 16;
  static constexpr int key_step = group_warps * warp_keys;
  static constexpr int own_rows = rows / 4;  ///< of each thread
  using Reader = TileReader<Format, HeadDim, key_step>;
  using Queries = QueryTile<Format, HeadDim, rows>;
  using Probabilities = TileLayout<rows, 2 * key_step>;

  struct Stage {
    alignas(128) std::byte keys[Reader::Layout::bytes];
    alignas(128) std::byte values[Reader::Layout::bytes];
  };
  /// Any more in flight would only queue, and a team's blocks would drift apart.
  static constexpr int stages = HeadDim <= 64 ? 2 : 1;

  struct Shared {
    alignas(1024) std::byte probabilities[Probabilities::bytes];
    alignas(1024) Queries queries;
    GroupPeers<own_rows> peers;
    union {
      Stage ring[stages];
      ResultTile<HeadDim, rows> results;
    };
  };

  /// What comes before `finish_narrow_task`.
  __device__ __forceinline__ static void attend(const Task& task, Shared& shared) {
    MediumTile(task, shared).walk();
    sync_group();  // every warp's results are written
    const Delivery<HeadDim, rows, Kind> delivery(task, task.params.narrow);
    delivery.put_all([&](int row, int channel) { return shared.results.at(row, channel); });
  }

 private:
  static constexpr DType math = math_type(Format);
  static constexpr int span = 64;  ///< `wgmma`'s M, and the depth of a `multiply`
  using Scores = float[own_rows][2];
  using Running = Softmax<own_rows, 2 * HeadDim / span, 0b11100>;

  __device__ __forceinline__ MediumTile(const Task& task, Shared& shared)
      : task_(task), shared_(shared), pages_(task, first_key_, key_step) {}

  __device__ __forceinline__ void walk() {
    await_previous_kernel();
    const QueryRows<HeadDim, rows> queries(task_);
    for (Stage& stage : shared_.ring) {
      fetch_keys(stage);
      fetch(Half::v, stage.values);
    }
    shared_.queries.fill(task_, queries);
    publish_to_tensor_cores();
    sync_group();  // the queries are written
    Running softmax([&](int r) { return shared_.queries.scales[row_of(r)]; });

    const KeyRange keys = task_.piece.keys;
    const KeyRange plain = task_.plain_keys<Kind>(0, rows);
    for (int key = keys.begin, at = 0; key < keys.end; key += key_step, at = (at + 1) % stages) {
      Stage& stage = shared_.ring[at];
      Scores scores = {};
      await_oldest();
      score(stage, scores);
      __syncwarp();  // every lane has read these keys, and no other warp reads them
      fetch_keys(stage);
      if (key < plain.begin || key + key_step > plain.end) shape(scores, softmax, key);
      softmax.weigh(scores, shared_.peers);
      share(scores);
      await_oldest();
      sync_group();  // every warp's part of P is written, and its values have landed
      accumulate(stage, softmax);
      sync_group();  // both are read
      fetch(Half::v, stage.values);
    }
    wait_for_copies<0>();
    store(softmax);
  }

  __device__ __forceinline__ static int row_of(int r) {
    return accumulator_column(lane_index(), r);
  }

  /// The first of this warp's 16 channels in the i-th span.
  __device__ __forceinline__ int channel_of(int i) const { return i * span + first_key_; }

  __device__ __forceinline__ void fetch_keys(Stage& stage) {
    pages_.advance();
    fetch(Half::k, stage.keys);
  }

  __device__ __forceinline__ void fetch(Half half, std::byte* tile) const {
    pages_.copy(half, shared_address(tile), first_key_);
    commit_copies();
  }

  __device__ __forceinline__ static void await_oldest() {
    wait_for_copies<2 * stages - 1>();
    __syncwarp();  // the other lanes' copies have landed too
  }

  /// One GEMM of 64 keys or channels (A) by the tile's rows (B), over a span of B's columns from
  /// `first` on. `fragment_at(i)` is the warp's part of A, from its column i on. A thread's results
  /// are added to `sums[row][column + half]`; `wgmma` indexes the same registers as [half][row].
  template <class Layout, int Columns, class FragmentAt>
  __device__ __forceinline__ static void multiply(FragmentAt fragment_at,
                                                  MatrixDescriptor<Layout> b, int first,
                                                  float (&sums)[own_rows][Columns], int column) {
    Fragment a[span / 16];
#pragma unroll
    for (int i = 0; i < span; i += 16) {
      a[i / 16] = fragment_at(i);
      pin(a[i / 16]);
    }
    float result[2][own_rows];
#pragma unroll
    for (int i = 0; i < 2 * own_rows; ++i) result[i % 2][i / 2] = sums[i / 2][column + i % 2];
    pin(result);
    begin_products();
#pragma unroll
    for (int i = 0; i < span; i += 16) {
      multiply_registers_by_rows<math, rows>(a[i / 16], b.columns_from(2 * (first + i)), result);
    }
    commit_products();
    await_products<0>(result);
#pragma unroll
    for (int i = 0; i < 2 * own_rows; ++i) sums[i / 2][column + i % 2] = result[i % 2][i / 2];
  }

  __device__ __forceinline__ void score(const Stage& stage, Scores& scores) const {
    const Reader keys{shared_address(stage.keys)};
    const MatrixDescriptor<typename Queries::Layout> queries(shared_.queries.rows);
#pragma unroll
    for (int c = 0; c < HeadDim; c += span) {
      multiply([&](int i) { return keys.template by_channels<Side::a>(first_key_, c + i); },
               queries, c, scores, 0);
    }
  }

  __device__ __forceinline__ void shape(Scores& scores, const Running& softmax, int key) const {
    // By way of a shuffle, or the assembler keeps every row's limits from step to step, and spills.
    const auto lane = static_cast<int>(held_lane_index());
    const auto row_at = [&](int r) { return accumulator_column(lane, r); };
    shape_scores<Kind, 1>(scores, softmax.scales, task_, row_at, key + first_key_ + lane / 4);
  }

  /// Writes the warp's 16 keys of every row of P.
  __device__ __forceinline__ void share(const Scores& p) const {
    const int lane = lane_index();
    const int offset =
        Probabilities::offset(lane / 16 * 8 + lane % 8, first_key_ / 8 + lane / 8 % 2);
#pragma unroll
    for (int r = 0; r < own_rows; r += 4) {
      const auto word = [&](int first, int key) {
        return pack_pair(math, p[first][key], p[first + 1][key]);
      };
      store_four_matrices<true>(
          shared_address(shared_.probabilities) + offset + 4 * r * Probabilities::pitch,
          {{word(r, 0), word(r, 1), word(r + 2, 0), word(r + 2, 1)}});
    }
    publish_to_tensor_cores();
  }

  __device__ __forceinline__ void accumulate(const Stage& stage, Running& softmax) const {
    const Reader values{shared_address(stage.values)};
    const MatrixDescriptor<Probabilities> p(shared_.probabilities);
#pragma unroll
    for (int i = 0; i < HeadDim / span; ++i) {
      multiply([&](int key) { return values.template by_rows<Side::a>(key, channel_of(i)); }, p, 0,
               softmax.sums, 2 * i);
    }
  }

  __device__ __forceinline__ void store(Running& softmax) const {
    // Past the barrier in this, no warp has copies in flight, so the results can replace the ring.
    shared_.peers.combine(softmax.totals, [](float a, float b) { return a + b; });
    const float scale = task_.params.cache.v_scale.at(task_.kv_head) * widening_scale(Format);
#pragma unroll
    for (int r = 0; r < own_rows; ++r) {
      const float log_sum = softmax.finish(r, scale);
      if (thread_index() < 4) shared_.results.log_sums[row_of(r)] = log_sum;
#pragma unroll
      for (int c = 0; c < 2 * HeadDim / span; ++c) {
        const int channel = channel_of(c / 2) + value_channel(true, c % 2, lane_index() / 4);
        shared_.results.means[row_of(r)][channel] = softmax.sums[r][c];
      }
    }
  }

  const Task& task_;
  Shared& shared_;
  const int first_key_ = warp_index() * warp_keys;  ///< of this warp's part of each step
  PageReader<typename Reader::Layout, warp_keys, Reuse::unlikely> pages_;
};

}  // namespace octavo::attention::cuda::sm90
