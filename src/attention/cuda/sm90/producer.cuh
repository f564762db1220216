#pragma once

#include "attention/cuda/page_reader.cuh"
#include "attention/cuda/sm90/pipeline.cuh"
#include "device/cuda/early_start.cuh"

namespace octavo::attention::cuda::sm90 {

/// One warp's part in filling a ring. A step's tile is handed over when that of `Ring::depth` steps
/// later is asked for, so copies are always in flight, from one task into the next too.
template <class Ring, class Reader>
class Feeder {
 public:
  __device__ __forceinline__ Feeder(Ring& ring, RingBarriers<Ring::stages>& barriers, int first_row)
      : ring_(ring), barriers_(barriers), first_row_(first_row) {
    if constexpr (Ring::change == Change::transpose) {
      constexpr std::uint32_t quarters = 0x28282828;
      static_assert(total_channels * Layout::pitch == group_threads * sizeof(uint2));
#pragma unroll
      for (int stage = 0; stage < Ring::stages; ++stage) {
        std::byte* rows = ring.stage(stage + 1) - total_channels * Layout::pitch;
        reinterpret_cast<uint2*>(rows)[thread_index()] = {quarters, quarters};
      }
    }
  }

  /// Hands over the oldest tile, if `primed`, and calls `copy(pass, address)` for a new one.
  template <class Copy>
  __device__ __forceinline__ void step(bool primed, Copy copy) {
    static_assert(Ring::change != Change::transpose);
    wait_for_copies<2 * Ring::depth - 1>();  // every other group is the other ring's
    if constexpr (Ring::change == Change::none) {
      if (primed) publish();
      refill(copy);
      commit_copies();
    } else {
      // Until it is primed the landing holds nothing, and the stage will be written again.
      widen_landing(ring_.landing(target_.stage), copy);
      commit_copies();
      if (primed) publish();
      target_ = target_.next();
    }
  }

  /// A warp turns its 32 keys into 32 bytes of each channel's row, 16 channels at a time. Keys take
  /// the order in which a consumer's threads hold their weights, and channels `value_channel`'s.
  __device__ __forceinline__ void transpose_oldest() {
    const SharedAddress landed =
        shared_address(ring_.landing(target_.stage)) + first_row_ * Stored::pitch;
    Fragment pairs[Stored::units];
    __syncwarp();  // the other lanes' copies have landed too
#pragma unroll
    for (int unit = 0; unit < Stored::units; ++unit) {
      pairs[unit] = load_four_matrices<true>(landed + Stored::offset(lane_, unit));
    }
    __syncwarp();  // every lane has read what `refill` overwrites
    await_free(cursor_);
    const SharedAddress row = shared_address(ring_.stage(cursor_.stage)) +
                              Layout::offset(lane_ % 16, first_row_ / unit_bytes + lane_ / 16);
#pragma unroll
    for (int unit = 0; unit < Stored::units; ++unit) {
      const Fragment& p = pairs[unit];
      store_four_matrices(row + unit * 16 * Layout::pitch,
                          {{__byte_perm(p[0], p[1], 0x6420), __byte_perm(p[0], p[1], 0x7531),
                            __byte_perm(p[2], p[3], 0x6420), __byte_perm(p[2], p[3], 0x7531)}});
    }
    cursor_ = cursor_.next();
  }

  /// The oldest tile must have been published to the tensor cores.
  __device__ __forceinline__ void hand_over() {
    barriers_.full[cursor_.stage].arrive();
    cursor_ = cursor_.next();
  }

  /// Calls `copy(pass, address)` for a new tile.
  template <class Copy>
  __device__ __forceinline__ void refill(Copy copy) {
    constexpr bool lands = Ring::change != Change::none;
    if constexpr (!lands) await_free(target_);
    const std::byte* tile = lands ? ring_.landing(target_.stage) : ring_.stage(target_.stage);
#pragma unroll
    for (int pass = 0; pass < Reader::passes; ++pass) copy(pass, shared_address(tile));
    target_ = target_.next();
  }

 private:
  using Stored = typename Ring::StoredLayout;
  using Layout = typename Ring::Layout;

  __device__ __forceinline__ void await_free(Cursor<Ring::stages> cursor) const {
    barriers_.free[cursor.stage].wait(cursor.lap ^ 1);
  }

  __device__ __forceinline__ void publish() {
    publish_to_tensor_cores();
    hand_over();
  }

  /// Each thread widens what it copied itself, so it need not wait for the others, and can refill
  /// each place as soon as it has read it.
  template <class Copy>
  __device__ __forceinline__ void widen_landing(std::byte* landing, Copy copy) const {
    constexpr int batch = Stored::units <= 8 ? Reader::passes : 2;  // as registers allow
    const std::byte* landed = landing + first_row_ * Stored::pitch;
#pragma unroll
    for (int first = 0; first < Reader::passes; first += batch) {
      uint4 codes[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        codes[i] = *reinterpret_cast<const uint4*>(landed + Reader::offset_of(lane_, first + i));
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) copy(first + i, shared_address(landing));
      if (first == 0) await_free(cursor_);
#pragma unroll
      for (int i = 0; i < batch; ++i) store_widened(first + i, codes[i]);
    }
  }

  /// Of every four channels, two go to each half of the row. The stores then miss each other's
  /// banks, and for V all four end up in one consumer's thread.
  __device__ __forceinline__ void store_widened(int pass, uint4 codes) const {
    constexpr auto pairs = widen<Ring::stored, Pairing::adjacent>;
    const uint2 a = pairs(codes.x), b = pairs(codes.y), c = pairs(codes.z), d = pairs(codes.w);
    std::byte* rows = ring_.stage(cursor_.stage) + first_row_ * Layout::pitch;
    const auto at = [&](int unit) -> uint4& {
      return *reinterpret_cast<uint4*>(
          rows + Layout::offset_below(Reader::row_of(0, pass), Reader::row_of(lane_, 0), unit));
    };
    at(Reader::unit_of(lane_)) = {a.x, b.x, c.x, d.x};
    at(Reader::unit_of(lane_) + Stored::units) = {a.y, b.y, c.y, d.y};
  }

  Ring& ring_;
  RingBarriers<Ring::stages>& barriers_;
  const int first_row_;
  const unsigned lane_ = held_lane_index();
  Cursor<Ring::stages> cursor_;  ///< the stage that is handed over next
  Cursor<Ring::change == Change::none ? Ring::stages : Ring::depth> target_;  ///< of the next copy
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
    Reader pages(task, first_row_, Tile::key_step);
    await_previous_kernel();
    prefetch_queries(task);
    for (int key = task.piece.keys.begin; key < task.piece.keys.end; key += Tile::key_step) {
      pages.advance();
      step([&](int pass, SharedAddress tile) { pages.copy_pass(pass, Half::k, tile, first_row_); },
           [&](int pass, SharedAddress tile) { pages.copy_pass(pass, Half::v, tile, first_row_); });
    }
  }

  /// Hands over the last steps.
  __device__ __forceinline__ void drain() {
    const auto nothing = [](int, SharedAddress) {};
    for (int i = 0; i < Tile::depth; ++i) step(nothing, nothing);
  }

 private:
  static constexpr int warp_keys = Tile::key_step / group_warps;
  using Reader =
      PageReader<typename Tile::Keys::StoredLayout, warp_keys, Reuse::likely, Tile::scoring>;

  template <class CopyKeys, class CopyValues>
  __device__ __forceinline__ void step(CopyKeys copy_keys, CopyValues copy_values) {
    if constexpr (Tile::fp8_sums) {  // a step's values share its keys' fence and barrier
      wait_for_copies<Tile::depth - 1>();
      if (steps_ >= Tile::depth) {
        values_.transpose_oldest();
        publish_to_tensor_cores();
        keys_.hand_over();
      }
      keys_.refill(copy_keys);
      values_.refill(copy_values);
      commit_copies();
    } else {
      keys_.step(steps_ >= Tile::depth, copy_keys);
      values_.step(steps_ >= Tile::depth, copy_values);
    }
    ++steps_;
  }

  /// The consumers are still at the previous task, so they will find these in L2.
  __device__ __forceinline__ static void prefetch_queries(const Task& task) {
    const Task::Place place = task.place(thread_index());
#pragma unroll
    for (int channel = 0; channel < Tile::head_dim; channel += 64) {
      if (place.exists && channel < task.params.cache.head_dim) {
        prefetch_to_l2(task.query(place, channel));
      }
    }
  }

  const int first_row_ = warp_index() * warp_keys;  ///< of this warp's part of each step
  Feeder<typename Tile::Keys, Reader> keys_;
  Feeder<typename Tile::Values, Reader> values_;
  int steps_ = 0;  ///< so far
};

}  // namespace octavo::attention::cuda::sm90
