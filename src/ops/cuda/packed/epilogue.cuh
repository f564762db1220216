#pragma once

#include "ops/cuda/activation.cuh"
#include "ops/cuda/packed/ring.cuh"

namespace octavo::ops::cuda::packed {

/// A lane's sums for a task: [strips, sides, the tokens that `accumulator_column` names].
template <class S>
using Sums = float[S::warp_strips][2][S::tokens / 4];

/// Takes a lane's sums to the output. Making it starts the loads of the rows' factors and biases.
template <class S>
class TaskEpilogue {
 public:
  __device__ __forceinline__ TaskEpilogue(const Job& job, const Task& task, int warp, int lane)
      : job_(job), task_(task), lane_(lane) {
    const Stack& stack = job.gemm.weights.packed;
    const int outputs = job.gemm.weights.outputs;
    const int strip = task.first_strip() + warp * strips;
    const bool exists = strip < stack.layout.strips();
    const float* bias = job.output.bias;
    row_ = exists ? stack.layout.row_at({strip, lane / 4, 0}) : outputs;
#pragma unroll
    for (int i = 0; i < 2 * strips; ++i) {
      const int row = row_ + i % 2 * stack.layout.half + i / 2;
      const std::int64_t entry =
          stack.stacked_strip(task.expert, strip + i / 2) * strip_rows + lane / 4 * 2 + i % 2;
      factors_[i / 2][i % 2] = exists ? __ldg(stack.factors + entry) : 0;
      biases_[i / 2][i % 2] = bias != nullptr && task.split == 0 && row < outputs
                                  ? __ldg(bias + std::int64_t{task.expert} * outputs + row)
                                  : 0;
    }
  }

  __device__ __forceinline__ void store(const Sums<S>& sums) const {
    const int outputs = job_.gemm.weights.outputs;
    const auto value = [&](int strip, int side, int i) {
      return fmaf(sums[strip][side][i], factors_[strip][side], biases_[strip][side]);
    };
    if (job_.output.gate) {
      return store_row<std::uint16_t>(row_, outputs / 2, [&](int strip, int i) {
        return apply(*job_.output.gate, value(strip, 0, i), value(strip, 1, i));
      });
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = row_ + side * job_.gemm.weights.packed.layout.half;
      const auto of_side = [&](int strip, int i) { return value(strip, side, i); };
      job_.output.elements.dtype == DType::f32 ? store_row<float>(row, outputs, of_side)
                                               : store_row<std::uint16_t>(row, outputs, of_side);
    }
  }

 private:
  static constexpr int strips = S::warp_strips;

  /// Writes `value(strip, i)` to the output's columns from `row` on, for each of the lane's tokens.
  template <class Element, class Value>
  __device__ __forceinline__ void store_row(int row, int width, Value value) const {
    if (row >= width) return;
    const std::int64_t first = task_.split * job_.gemm.x.rows() + task_.token;
    const int own = accumulator_column(lane_, 0);
    Element* out = static_cast<Element*>(job_.output.elements.data) + (first + own) * width + row;
    const int pitch = pinned(width);  // or each token's offset would keep a register
    const int tokens = task_.tokens - own;
#pragma unroll
    for (int i = 0; i < S::tokens / 4; ++i) {
      const int token = accumulator_column(0, i);
      if (token >= tokens) continue;
      write(out + static_cast<unsigned>(token * pitch), value(0, i), value(strips - 1, i));
    }
  }

  __device__ __forceinline__ static void write(float* out, float first, float second) {
    if constexpr (strips == 1) {
      *out = first;
    } else {
      *reinterpret_cast<float2*>(out) = {first, second};
    }
  }

  __device__ __forceinline__ static void write(std::uint16_t* out, float first, float second) {
    using Bits = std::conditional_t<strips == 1, std::uint16_t, std::uint32_t>;
    *reinterpret_cast<Bits*>(out) = static_cast<Bits>(pack_pair(S::C::math, first, second));
  }

  const Job& job_;
  const Task& task_;
  const int lane_;
  int row_;  ///< of the lane's first strip, on side 0; past the outputs if there is no such strip
  float factors_[strips][2];
  float biases_[strips][2];
};

}  // namespace octavo::ops::cuda::packed
