#pragma once

// The packed GEMM on Hopper's `wgmma`, which takes the decoded weights from registers and reads x
// itself.

#include "device/cuda/sm90/tensor_map.cuh"
#include "device/cuda/sm90/wgmma.cuh"
#include "ops/cuda/packed/kernel.cuh"

namespace octavo::ops::cuda::packed {

struct WgmmaCores {
  /// TMA copies x in boxes of one tile. A thread sees to one box of each stage.
  class Input {
   public:
    static constexpr int box_rows = 32;
    template <class S>
    static constexpr int arrivals = S::tiles* S::tokens / box_rows;

    explicit Input(const Operand& x) : map_(x.elements, box_rows) {}

    __device__ __forceinline__ void prepare() const {
      publish_to_tensor_cores();  // the barriers, which TMA arrives at
      map_.prepare();
    }

    template <class S>
    __device__ __forceinline__ void feed(const Job& job, Ring<S> ring, int thread) const {
      if (thread >= arrivals<S>) return;
      const int tile = thread % S::tiles;
      const int row = thread / S::tiles * box_rows;
      for_each_task<S>(job, [&](const Task& task) {
        await_previous_kernel();
        for (int step = task.begin; step < task.end; ++step) {
          S& stage = ring.next_free();
          if (row >= task.tokens) {
            stage.full.arrive_in_block(0);
            continue;
          }
          map_.copy<Reuse::likely>(task.token + row, step * S::tiles + tile,
                                   stage.x + tile * S::X::panel_bytes + row * S::X::pitch,
                                   stage.full);
        }
      });
    }

   private:
    TensorMap map_;
  };

  template <class S>
  static constexpr bool trades_registers = S::tokens == many_tokens.tokens;

  template <class S>
  __device__ __forceinline__ static void become_consumer() {
    if constexpr (trades_registers<S>) grow_registers<224>();
  }

  template <class S>
  __device__ __forceinline__ static void become_producer() {
    if constexpr (trades_registers<S>) shrink_registers<56>();
  }

  /// A warp decodes one tile while the products of the one before it run, also across stages.
  template <int Tokens, class S>
  __device__ __forceinline__ static void multiply(Ring<S>& ring, int steps, const Layout& layout,
                                                  int warp, int lane, Sums<S>& sums) {
    constexpr int parts = S::tiles * S::warp_strips;
    SharedAddress previous = 0;  // its stage's `free`
#pragma unroll
    for (auto& strip : sums) pin(strip);
    int step = 0;
#pragma unroll 1
    do {
      S& stage = ring.next_full();
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        const int tile = part / S::warp_strips;
        const int strip = part % S::warp_strips;
        start_tile<Tokens>(stage, tile,
                           stage.reader(layout, warp * S::warp_strips + strip, tile, lane),
                           sums[strip]);
        // The next step decodes into the same registers, which its products must have left.
        await_groups<(parts > 1 ? 1 : 0)>();
        if (part == 0) arrive_if(step > 0 && lane == 0, previous);
      }
      previous = stage.free.address();
    } while (++step < steps);
#pragma unroll
    for (auto& strip : sums) await_products<0>(strip);
    arrive_if(lane == 0, previous);
  }

 private:
  /// A branch among unfinished products would make the assembler wait for each in turn. Products
  /// that have ended show that the whole warp has read their weights.
  __device__ __forceinline__ static void arrive_if(bool condition, SharedAddress barrier) {
    asm volatile(
        "{ .reg .pred arrives;\n"
        "  setp.ne.s32 arrives, %1, 0;\n"
        "  @arrives mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
        "r"(static_cast<int>(condition))
        : "memory");
  }

  template <int Pending>
  __device__ __forceinline__ static void await_groups() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  }

  template <int Tokens, class S>
  __device__ __forceinline__ static void start_tile(const S& stage, int tile,
                                                    const TileReader<typename S::C>& reader,
                                                    float (&sums)[2][S::tokens / 4]) {
    const MatrixDescriptor<typename S::X> x(stage.x);
    Fragment weights[tile_fragments];
    reader.decode(weights);
#pragma unroll
    for (Fragment& fragment : weights) pin(fragment);
    begin_products();
#pragma unroll
    for (int i = 0; i < tile_fragments; ++i) {
      multiply_registers_by_rows<S::C::math, Tokens>(
          weights[i], x.columns_from(2 * (tile * tile_columns + i * fragment_columns)), sums);
    }
    commit_products();
  }
};

template <DType Math>
void multiply_by_wgmma(const Job& job, cudaStream_t stream) {
  with_codec<Math>(job.gemm.weights.packed.layout, [&]<class C>(C) {
    if constexpr (C::kind != Codec::wide && !C::scales_sums) {
      launch_if_tiled<C, WgmmaCores, some_tokens>(job, stream);
      launch_if_tiled<C, WgmmaCores, many_rows>(job, stream);
      launch_if_tiled<C, WgmmaCores, many_tokens>(job, stream);
    }
  });
}

}  // namespace octavo::ops::cuda::packed
