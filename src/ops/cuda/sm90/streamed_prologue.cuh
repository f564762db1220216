#pragma once

// A streamed GEMM of few tokens can round its own input, which saves the step a kernel. Each block
// rounds only the columns that it multiplies, straight into its ring.

#include "ops/cuda/sm90/streamed_epilogue.cuh"
#include "ops/cuda/sm90/streamed_gemm.h"

namespace octavo::ops::cuda::sm90 {

/// Half a warp rounds one step's columns, which are a group, of every `stride_`-th token.
class InputRounder {
 public:
  /// For all consumers, who need not have waited.
  __device__ __forceinline__ InputRounder(const TensorView& x, const Shares::Share& share)
      : dtype_(x.dtype),
        tokens_(static_cast<int>(x.shape[0])),
        pitch_(static_cast<int>(x.shape[1]) / Octet::size) {
    const int steps = share.end - share.begin;
    const auto half_warp = static_cast<int>(threadIdx.x / lanes);
    stride_ = pinned(half_warps / steps);
    stage_ = pinned(half_warp % steps);
    first_ =
        pinned(half_warp / steps < stride_ ? half_warp / steps : tokens_);  // spare ones get none
    const int octet = (share.begin + stage_) * lanes + static_cast<int>(threadIdx.x % lanes);
    words_ = pinned(octet < pitch_ ? static_cast<const uint4*>(x.data) + octet : nullptr);
  }

  /// Afterwards, the ring's first stages have their tokens and those tokens' scales.
  template <class Ring>
  __device__ __forceinline__ void fill(Ring& ring) const {
    tokens_ <= stride_ ? round_tokens<1>(ring) : round_tokens<4>(ring);
    publish_to_tensor_cores();
    __syncwarp();
    sync_two_groups(1);  // every token is written
  }

 private:
  static constexpr int lanes = group_columns / Octet::size;
  static constexpr int half_warps = streaming_warps * warp_size / lanes;
  static_assert(Streamed::max_rounding_steps <= half_warps);

  /// `Batch` of them at a time, so that their latencies overlap.
  template <int Batch, class Ring>
  __device__ __forceinline__ void round_tokens(Ring& ring) const {
    const unsigned lane = threadIdx.x % lanes;
#pragma unroll 1
    for (int start = 0; start < tokens_; start += Batch * stride_) {
      const auto token = [&](int i) { return start + first_ + i * stride_; };
      uint4 words[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        words[i] =
            token(i) < tokens_ && words_ != nullptr ? __ldcg(words_ + token(i) * pitch_) : uint4{};
      float peaks[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        peaks[i] = reduce_lanes(Octet::unpack(dtype_, words[i]).peak(), Max{}, lanes);
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (token(i) >= tokens_) break;
        const float scale = scale_for_peak(peaks[i]);
        *reinterpret_cast<uint2*>(ring.stages[stage_].x + Ring::X::offset(token(i), lane / 2) +
                                  lane % 2 * sizeof(uint2)) =
            codes_of(Octet::unpack(dtype_, words[i]), scale);
        if (lane == 0) ring.token_scales[stage_].values[token(i)] = scale;
      }
    }
  }

  DType dtype_;
  int tokens_;
  int pitch_;  ///< in octets
  int stride_;
  int stage_;
  int first_;
  const uint4* words_;  ///< in token 0, or null past its end
};

}  // namespace octavo::ops::cuda::sm90
