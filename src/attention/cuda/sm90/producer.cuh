#pragma once

#include "attention/cuda/page_reader.cuh"
#include "attention/cuda/sm90/pipeline.cuh"

namespace octavo::attention::cuda::sm90 {

/// One warp's part in filling a ring. A step's tile is handed over when the next step's is asked
/// for, so copies are always in flight, from one task into the next too.
template <class Ring, class Reader>
class Feeder {
 public:
  __device__ __forceinline__ Feeder(Ring& ring, RingBarriers<Ring::stages>& barriers, int first_row)
      : ring_(ring), barriers_(barriers), first_row_(first_row) {}

  /// Hands over the previous tile, if `behind`, and calls `copy(pass, address)` for the next.
  template <class Copy>
  __device__ __forceinline__ void step(bool behind, Copy copy) {
    wait_for_copies<1>();  // the one group in between is the other ring's
    if constexpr (Ring::widens) {
      widen_landing(copy);  // on the first step it holds nothing, and the stage is written again
      commit_copies();
      if (behind) hand_over();
    } else {
      if (behind) hand_over();
      await_free();
      const SharedAddress tile = shared_address(ring_.stage(cursor_.stage));
#pragma unroll
      for (int pass = 0; pass < Reader::passes; ++pass) copy(pass, tile);
      commit_copies();
    }
  }

 private:
  using Stored = typename Ring::StoredLayout;
  using Layout = typename Ring::Layout;

  __device__ __forceinline__ void await_free() const {
    barriers_.free[cursor_.stage].wait(cursor_.lap ^ 1);
  }

  __device__ __forceinline__ void hand_over() {
    publish_to_tensor_cores();
    barriers_.full[cursor_.stage].arrive();
    cursor_ = cursor_.next();
  }

  /// Each thread widens what it copied itself, so it need not wait for the others, and can refill
  /// each place as soon as it has read it.
  template <class Copy>
  __device__ __forceinline__ void widen_landing(Copy copy) const {
    constexpr int batch = Stored::units <= 8 ? Reader::passes : 2;  // as registers allow
    const std::byte* landed = ring_.landing() + first_row_ * Stored::pitch;
    const int unit = Reader::unit_of(lane_);
#pragma unroll
    for (int first = 0; first < Reader::passes; first += batch) {
      uint4 codes[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        codes[i] = *reinterpret_cast<const uint4*>(
            landed + Stored::offset(Reader::row_of(lane_, first + i), unit));
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) copy(first + i, shared_address(ring_.landing()));
      if (first == 0) await_free();
#pragma unroll
      for (int i = 0; i < batch; ++i)
        store_widened(Reader::row_of(lane_, first + i), unit, codes[i]);
    }
  }

  /// Of every four channels, two go to each half of the row. The stores then miss each other's
  /// banks, and for V all four end up in one consumer's thread.
  __device__ __forceinline__ void store_widened(int row, int unit, uint4 codes) const {
    constexpr auto pairs = widen<Ring::stored, Pairing::adjacent>;
    const uint2 a = pairs(codes.x), b = pairs(codes.y), c = pairs(codes.z), d = pairs(codes.w);
    std::byte* rows = ring_.stage(cursor_.stage) + first_row_ * Layout::pitch;
    *reinterpret_cast<uint4*>(rows + Layout::offset(row, unit)) = {a.x, b.x, c.x, d.x};
    *reinterpret_cast<uint4*>(rows + Layout::offset(row, unit + Stored::units)) = {a.y, b.y, c.y,
                                                                                   d.y};
  }

  Ring& ring_;
  RingBarriers<Ring::stages>& barriers_;
  const int first_row_;
  const unsigned lane_ = held_lane_index();
  Cursor<Ring::stages> cursor_;  ///< the stage that is handed over next
};

/// The warpgroup that feeds wide tiles: it copies K and V from their pages, and widens FP8 once for
/// both consumers.
template <class Tile>
class Producer {
 public:
  __device__ __forceinline__ explicit Producer(typename Tile::Shared& shared)
      : keys_(shared.keys, shared.key_barriers, first_row_),
        values_(shared.values, shared.value_barriers, first_row_) {}

  __device__ __forceinline__ void feed(const Task& task) {
    const Pages& cache = task.params.cache;
    Reader pages(task, first_row_, Tile::key_step);
    prefetch_queries(task);
    for (int key = task.piece.keys.begin; key < task.piece.keys.end; key += Tile::key_step) {
      pages.advance();
      keys_.step(behind_, [&](int pass, SharedAddress tile) {
        pages.copy_pass(pass, cache.k, tile, first_row_);
      });
      values_.step(behind_, [&](int pass, SharedAddress tile) {
        pages.copy_pass(pass, cache.v, tile, first_row_);
      });
      behind_ = true;
    }
  }

  /// Hands over the last step.
  __device__ __forceinline__ void drain() {
    keys_.step(behind_, [](int, SharedAddress) {});
    values_.step(behind_, [](int, SharedAddress) {});
  }

 private:
  static constexpr int warp_keys = Tile::key_step / group_warps;
  using Reader = PageReader<typename Tile::Keys::StoredLayout, warp_keys, Reuse::likely>;

  /// The consumers are still at the previous task, so they will find these in L2.
  __device__ __forceinline__ static void prefetch_queries(const Task& task) {
    const Task::Place place = task.place(thread_index());
#pragma unroll
    for (int channel = 0; channel < Tile::head_dim; channel += 64) {
      if (place.exists && channel < task.params.cache.head_dim) {
        prefetch_to_l2(task.query(place) + channel);
      }
    }
  }

  const int first_row_ = warp_index() * warp_keys;  ///< of this warp's part of each step
  Feeder<typename Tile::Keys, Reader> keys_;
  Feeder<typename Tile::Values, Reader> values_;
  bool behind_ = false;  ///< a step is fetched and not yet handed over
};

}  // namespace octavo::attention::cuda::sm90
