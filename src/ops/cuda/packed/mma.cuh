#pragma once

// The packed GEMM on `mma.sync`, for any GPU.

#include "ops/cuda/packed/kernel.cuh"

namespace octavo::ops::cuda::packed {

/// Copies a task's tokens. Columns past x become zeros.
template <class S>
class InputFeed {
 public:
  __device__ __forceinline__ InputFeed(const Operand& x, const Task& task, int thread)
      : row_units_(static_cast<int>(x.width()) / Octet::size),
        unit_(thread % tile_units),
        passes_(ceil_div(task.tokens - thread / tile_units, pass_rows)),
        offset_(S::X::offset(thread / tile_units, unit_)),
        source_(static_cast<const uint4*>(x.elements.data) +
                std::int64_t{task.token + thread / tile_units} * row_units_ + unit_) {}

  __device__ __forceinline__ void copy(int step, S& stage) const {
    const int first = step * S::X::units;
    const uint4* source = source_ + first;
    SharedAddress target = shared_address(stage.x) + offset_;
#pragma unroll(S::tokens > 16 ? 4 : 1)
    for (int pass = 0; pass < passes_; ++pass) {
#pragma unroll
      for (int tile = 0; tile < S::tiles; ++tile) {
        copy_async<Reuse::likely>(target + tile * S::X::panel_bytes, source + tile * tile_units,
                                  first + tile * tile_units + unit_ < row_units_);
      }
      source += pass_rows * row_units_;
      target += pass_rows * S::X::pitch;
    }
  }

 private:
  static constexpr int tile_units = tile_columns / Octet::size;
  static constexpr int pass_rows = feed_threads / tile_units;
  static_assert(pass_rows % 8 == 0, "a thread's rows must all be swizzled alike");

  const int row_units_;
  const int unit_;
  const int passes_;
  const int offset_;
  const uint4* source_;
};

/// A warp's strips, which it multiplies by `Tokens` tokens half a tile at a time.
template <class S, int Tokens>
struct Strips {
  using C = typename S::C;
  static constexpr int count = S::warp_strips;
  /// With eight tokens, each product would wait for the one before. So every other one goes to the
  /// sums of the next eight, which do not exist.
  static constexpr bool alternates = Tokens == 8 && !C::scales_sums;

  struct Half {
    Fragment fragments[count][2];
    typename C::Scale scales[count];
  };

  /// A tile's half 1 must follow its half 0.
  __device__ __forceinline__ Half decode(const S& stage, int tile, int half) {
    Half weights;
#pragma unroll
    for (int strip = 0; strip < count; ++strip) {
      const auto reader = stage.reader(layout, warp * count + strip, tile, lane);
#pragma unroll
      for (int side = 0; side < 2 && half == 0; ++side) words[strip][side] = reader.read(side);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        weights.fragments[strip][i] = reader.fragment(words[strip], 2 * half + i);
      weights.scales[strip] = reader.scale(0);
    }
    return weights;
  }

  __device__ __forceinline__ void add(const Half& weights, const S& stage, int tile, int half) {
#pragma unroll
    for (int token = 0; token < Tokens; token += 8) {
      const Fragment x = load_four_matrices<false>(
          shared_address(stage.x) +
          S::X::offset_below(token, lane % 8, 8 * tile + 4 * half + lane / 8));
#pragma unroll
      for (int strip = 0; strip < count; ++strip) add_eight(weights, strip, x, token / 4);
    }
  }

  /// For eight tokens, of which the lane's are the sums' columns `first` and the next.
  __device__ __forceinline__ void add_eight(const Half& weights, int strip, const Fragment& x,
                                            int first) {
    float part[2][2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = first + (alternates ? 2 * i : 0);
      float* top = C::scales_sums ? part[0] : sums[strip][0] + column;
      float* bottom = C::scales_sums ? part[1] : sums[strip][1] + column;
      multiply_add<C::math>(weights.fragments[strip][i], x[2 * i], x[2 * i + 1], top[0], top[1],
                            bottom[0], bottom[1]);
    }
    if constexpr (C::scales_sums) {
      const float2 scale = weights.scales[strip];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = sums[strip][i / 2][first + i % 2];
        sum = fmaf(part[i / 2][i % 2], i < 2 ? scale.x : scale.y, sum);
      }
    }
  }

  __device__ __forceinline__ void finish() {
    if constexpr (alternates) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[0][i / 2][i % 2] += sums[0][i / 2][2 + i % 2];
    }
  }

  const Layout& layout;
  const int warp;
  const int lane;
  Sums<S>& sums;
  typename TileReader<C>::Words words[count][2] = {};  ///< of the tile that is being decoded
};

struct MmaCores {
  struct Input {
    template <class S>
    static constexpr int arrivals = feed_threads;

    explicit Input(const Operand&) {}
    __device__ __forceinline__ void prepare() const {}

    template <class S>
    __device__ __forceinline__ void feed(const Job& job, Ring<S> ring, int thread) const {
      for_each_task<S>(job, [&](const Task& task) {
        const InputFeed<S> x(job.gemm.x, task, thread);
        await_previous_kernel();
        for (int step = task.begin; step < task.end; ++step) {
          S& stage = ring.next_free();
          x.copy(step, stage);
          stage.full.arrive_after_copies();
        }
      });
    }
  };

  template <class S>
  __device__ __forceinline__ static void become_consumer() {}
  template <class S>
  __device__ __forceinline__ static void become_producer() {}

  /// A warp decodes half a tile while it multiplies the half before, also across stages.
  template <int Tokens, class S>
  __device__ __forceinline__ static void multiply(Ring<S>& ring, int steps, const Layout& layout,
                                                  int warp, int lane, Sums<S>& sums) {
    Strips<S, Tokens> strips{layout, warp, lane, sums};
    S* stage = &ring.next_full();
    auto front = strips.decode(*stage, 0, 0);
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      S* next = stage;  // after the last step, what is decoded goes unused
#pragma unroll
      for (int tile = 0; tile < S::tiles; ++tile) {
        const auto back = strips.decode(*stage, tile, 1);
        strips.add(front, *stage, tile, 0);
        if (tile == S::tiles - 1 && left > 1) next = &ring.next_full();
        front = strips.decode(*next, (tile + 1) % S::tiles, 0);
        strips.add(back, *stage, tile, 1);
      }
      stage->free.arrive();
      stage = next;
    }
    strips.finish();
  }
};

template <DType Math>
void multiply_by_mma(const Job& job, cudaStream_t stream) {
  with_codec<Math>(job.gemm.weights.packed.layout, [&]<class C>(C) {
    launch_if_tiled<C, MmaCores, few_tokens>(job, stream);
    launch_if_tiled<C, MmaCores, some_tokens>(job, stream);
    launch_if_tiled<C, MmaCores, many_rows>(job, stream);
  });
}

}  // namespace octavo::ops::cuda::packed
