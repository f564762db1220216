#pragma once

#include "attention/cuda/page_reader.cuh"
#include "attention/cuda/sm90/pipeline.cuh"

namespace octavo::attention::cuda::sm90 {

/// The warpgroup that feeds wide tiles: it copies K and V from their pages, and widens FP8 values
/// once for both consumers. It hands over a step's tiles after it has asked for the next step's, so
/// copies are always in flight, from one task into the next too.
template <class Tile>
class Producer {
 public:
  __device__ __forceinline__ explicit Producer(typename Tile::Shared& shared) : shared_(shared) {}

  __device__ __forceinline__ void feed(const Task& task) {
    Reader pages(task, first_row_, Tile::key_step);
    prefetch_queries(task);
    for (int key = task.piece.keys.begin; key < task.piece.keys.end; key += Tile::key_step) {
      pages.advance();
      fetch_keys(pages, task.params.cache.k);
      if (behind_) hand_over_keys<2>();
      fetch_values(pages, task.params.cache.v);
      if (behind_) hand_over_values<2>();
      behind_ = true;
    }
  }

  /// Hands over the last step.
  __device__ __forceinline__ void drain() {
    if (!behind_) return;
    hand_over_keys<1>();
    hand_over_values<0>();
  }

 private:
  static constexpr int warp_keys = Tile::key_step / group_warps;
  using Stored = typename Tile::StoredLayout;
  using Widened = typename Tile::ValueLayout;
  using Reader = PageReader<Stored, warp_keys, Reuse::likely>;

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

  __device__ __forceinline__ void fetch_keys(const Reader& pages, const std::byte* source) {
    shared_.key_ring.free[fetched_keys_.stage].wait(fetched_keys_.lap ^ 1);
    pages.copy(source, shared_address(shared_.keys[fetched_keys_.stage]), first_row_);
    commit_copies();
    fetched_keys_.advance();
  }

  __device__ __forceinline__ void fetch_values(const Reader& pages, const std::byte* source) {
    const int stage = fetched_values_.stage;
    if constexpr (Tile::fp8) {
      static_assert(Tile::value_stages == 2, "the landing has as many stages as the ring");
      pages.copy(source, shared_address(shared_.landing[stage]), first_row_);
    } else {
      shared_.value_ring.free[stage].wait(fetched_values_.lap ^ 1);
      pages.copy(source, shared_address(shared_.values[stage]), first_row_);
    }
    commit_copies();
    fetched_values_.advance();
  }

  /// `Later` groups of copies have been started since the one that is handed over.
  template <int Later>
  __device__ __forceinline__ void hand_over_keys() {
    wait_for_copies<Later>();
    publish_to_tensor_cores();
    shared_.key_ring.full[ready_keys_.stage].arrive();
    ready_keys_.advance();
  }

  template <int Later>
  __device__ __forceinline__ void hand_over_values() {
    const int stage = ready_values_.stage;
    wait_for_copies<Later>();
    if constexpr (Tile::fp8) {
      shared_.value_ring.free[stage].wait(ready_values_.lap ^ 1);
      widen_values(shared_.landing[stage] + first_row_ * Stored::pitch,
                   shared_.values[stage] + first_row_ * Widened::pitch);
    }
    publish_to_tensor_cores();
    shared_.value_ring.full[stage].arrive();
    ready_values_.advance();
  }

  /// Each thread widens what it copied itself, so it need not wait for the others.
  __device__ __forceinline__ static void widen_values(const std::byte* source, std::byte* target) {
    uint4 codes[warp_keys * Stored::units / warp_size];
    int pass = 0;
    Reader::for_each_unit([&](int row, int unit) {
      codes[pass++] = *reinterpret_cast<const uint4*>(source + Stored::offset(row, unit));
    });
    pass = 0;
    Reader::for_each_unit([&](int row, int unit) {
      const auto store = [&](int place, std::uint32_t first, std::uint32_t second) {
        const uint2 low = widen<Tile::format, Pairing::adjacent>(first);
        const uint2 high = widen<Tile::format, Pairing::adjacent>(second);
        *reinterpret_cast<uint4*>(target + Widened::offset(row, place)) = {low.x, low.y, high.x,
                                                                           high.y};
      };
      const uint4 words = codes[pass++];
      store(unit, words.x, words.y);
      store(unit + Stored::units, words.z, words.w);
    });
  }

  typename Tile::Shared& shared_;
  const int first_row_ = warp_index() * warp_keys;  ///< of this warp's part of each step
  bool behind_ = false;                             ///< a step is fetched and not yet handed over
  Cursor<Tile::key_stages> fetched_keys_;
  Cursor<Tile::key_stages> ready_keys_;
  Cursor<Tile::value_stages> fetched_values_;
  Cursor<Tile::value_stages> ready_values_;
};

}  // namespace octavo::attention::cuda::sm90
