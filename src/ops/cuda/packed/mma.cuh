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

  template <int Tokens, class S>
  __device__ __forceinline__ static void multiply(Ring<S>& ring, int steps, const Layout& layout,
                                                  int warp, int lane, Sums<S>& sums) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      S& stage = ring.next_full();
      add_stage<Tokens>(stage, layout, warp, lane, sums);
      stage.free.arrive();
    }
    if constexpr (alternates<Tokens, typename S::C>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[0][i / 2][i % 2] += sums[0][i / 2][2 + i % 2];
    }
  }

 private:
  /// With eight tokens, each product would wait for the one before. So every other one goes to the
  /// sums of the next eight, which do not exist.
  template <int Tokens, class C>
  static constexpr bool alternates = Tokens == 8 && !C::scales_sums;

  template <int Tokens, class S>
  __device__ __forceinline__ static void add_stage(const S& stage, const Layout& layout, int warp,
                                                   int lane, Sums<S>& sums) {
    using C = typename S::C;
#pragma unroll
    for (int tile = 0; tile < S::tiles; ++tile) {
      Fragment weights[S::warp_strips][tile_fragments];
      typename C::Scale scales[S::warp_strips];
#pragma unroll
      for (int strip = 0; strip < S::warp_strips; ++strip) {
        const auto reader = stage.reader(layout, warp * S::warp_strips + strip, tile, lane);
        reader.decode(weights[strip]);
        scales[strip] = reader.scale(0);
      }
#pragma unroll
      for (int token = 0; token < Tokens; token += 8) {
        const auto x_at = [&](int unit) {
          return load_four_matrices<false>(
              shared_address(stage.x) +
              S::X::offset_below(token, lane % 8, 8 * tile + unit + lane / 8));
        };
        const Fragment x[2] = {x_at(0), x_at(4)};
#pragma unroll
        for (int strip = 0; strip < S::warp_strips; ++strip)
          add_tile<C, alternates<Tokens, C>>(weights[strip], scales[strip], x, sums[strip],
                                             token / 4);
      }
    }
  }

  /// For eight tokens, of which the lane's are the sums' columns `first` and the next.
  template <class C, bool Alternates, int Columns>
  __device__ __forceinline__ static void add_tile(const Fragment (&weights)[tile_fragments],
                                                  const typename C::Scale& scale,
                                                  const Fragment (&x)[2], float (&sums)[2][Columns],
                                                  int first) {
    float part[2][2] = {};
#pragma unroll
    for (int i = 0; i < tile_fragments; ++i) {
      const int column = first + (Alternates ? i % 2 * 2 : 0);
      float* top = C::scales_sums ? part[0] : sums[0] + column;
      float* bottom = C::scales_sums ? part[1] : sums[1] + column;
      multiply_add<C::math>(weights[i], x[i / 2][i % 2 * 2], x[i / 2][i % 2 * 2 + 1], top[0],
                            top[1], bottom[0], bottom[1]);
    }
    if constexpr (C::scales_sums) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = sums[i / 2][first + i % 2];
        sum = fmaf(part[i / 2][i % 2], i < 2 ? scale.x : scale.y, sum);
      }
    }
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
