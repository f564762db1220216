#pragma once

#include "ops/cuda/pending.cuh"
#include "ops/ops.h"

namespace octavo::ops::cuda {

constexpr int quick_norm_warps = 16;
constexpr int quick_norm_threads = quick_norm_warps * warp_size;
constexpr int quick_norm_registers = 80;  ///< all that a streamed GEMM's block leaves
constexpr int lean_norm_registers = 40;   ///< so that three blocks share a multiprocessor

/// Whether it has a residual and gains, and only adds an update.
inline bool adds_and_norms(const Norm& norm) {
  return norm.residual && norm.gains && !norm.update_gains && norm.residual_factor == 1;
}

inline bool is_usual_norm(const Norm& norm) {
  return adds_and_norms(norm) && norm.update.bias == nullptr;
}

/// A number from each of a row's warps, in shared memory. Those of absent warps are zeros.
struct alignas(16) WarpValues {
  template <class Combine>
  __device__ __forceinline__ void put(int warp, float value, Combine combine) {
    value = reduce_lanes(value, combine);
    if (lane_index() == 0) values[warp] = value;
  }

  /// After a barrier.
  template <class Combine>
  __device__ __forceinline__ float total(Combine combine) const {
    float quarters[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 four = reinterpret_cast<const float4*>(values)[i];
      quarters[i] = combine(combine(four.x, four.y), combine(four.z, four.w));
    }
    return combine(combine(quarters[0], quarters[1]), combine(quarters[2], quarters[3]));
  }

  float values[quick_norm_warps];
};

/// One thread's octet of a usual norm, with as little as can be left for after the wait. `Update`
/// is one of the readers in pending.cuh.
template <DType Type, class Update>
class QuickNorm {
 public:
  __device__ __forceinline__ QuickNorm(const Norm& norm, OctetPlace place)
      : residual_(place.in(norm.residual)),
        update_(norm.update, place),
        gains_(load_or(place.exists ? static_cast<const float*>(norm.gains.data) : nullptr,
                       place.column, 0)),
        factor_(norm.factor),
        epsilon_(norm.epsilon),
        inverse_width_(1 / static_cast<float>(norm.residual.shape[1])) {}

  /// For the whole block, once it has waited. `warp` counts within the row, whose `squares` are
  /// zeros.
  __device__ __forceinline__ Octet compute(WarpValues& squares, int warp) {
    const uint4 residual = load_if_any(residual_);
    const Octet addend = update_.load();
    Octet x = Octet::unpack(Type, residual);
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) x[i] = fmaf(factor_, addend[i], x[i]);
    sum_ = x.pack(Type);
    x = Octet::unpack(Type, sum_);
    float own[2] = {};
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) own[i % 2] = fmaf(x[i], x[i], own[i % 2]);
    squares.put(warp, own[0] + own[1], Sum{});
    __syncthreads();  // every warp's squares are written
    scale_ = rsqrtf(fmaf(squares.total(Sum{}), inverse_width_, epsilon_));
    return with_gains(gains_);
  }

  /// Afterwards, the norm with any gains.
  __device__ __forceinline__ Octet with_gains(const Octet& gains) const {
    Octet x = Octet::unpack(Type, sum_);
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) x[i] *= scale_ * gains[i];
    return x;
  }

  __device__ __forceinline__ void store_residual() const {
    if (residual_ != nullptr) *residual_ = sum_;
  }

 private:
  uint4* residual_;
  Update update_;
  Octet gains_;
  float factor_;
  float epsilon_;
  float inverse_width_;
  uint4 sum_;
  float scale_;  ///< 1 / the sum's RMS
};

}  // namespace octavo::ops::cuda
