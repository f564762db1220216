#pragma once

#include <cmath>

#include "attention/cuda/layout.h"
#include "device/cuda/ptx.cuh"

namespace octavo::attention::cuda {

/// The weights of a thread's rows `r` and `r + 1` for the 16 keys from `key` on, as the A operand
/// of their product with V. A result's layout is already that of an operand.
template <DType Math, int Rows, int Keys>
__device__ __forceinline__ Fragment pack_weights(const float (&weights)[Rows][Keys], int r,
                                                 int key) {
  const float* top = &weights[r][key / 4];
  const float* bottom = &weights[r + 1][key / 4];
  return {{pack_pair(Math, top[0], top[1]), pack_pair(Math, bottom[0], bottom[1]),
           pack_pair(Math, top[2], top[3]), pack_pair(Math, bottom[2], bottom[3])}};
}

/// A softmax's `Peers` are other warps that hold the same rows, and so must keep the same bases.
/// This is for a warp that has none.
struct NoPeers {
  __device__ __forceinline__ static bool any(bool condition) {
    return __any_sync(all_lanes, condition);
  }

  /// Combines each of a thread's values with those of the same lane in its peers.
  template <int Rows, class Combine>
  __device__ __forceinline__ static void combine(float (&)[Rows], Combine) {}
};

/// A thread's share of a running softmax: `Rows` rows, and `Channels` of their weighted sums of
/// values. Lanes whose indices differ only in the bits `RowLanes` hold the same rows.
///
/// A weight is 2^(score - base). A row's base moves only when one of its own weights would leave
/// FP16's range, so most steps neither talk to other lanes nor rescale the sums.
template <int Rows, int Channels, int RowLanes>
struct Softmax {
  /// Log2 of the largest weight after a move. High, so that FP16 keeps weights 2^-30 as large.
  static constexpr float fresh_peak = 8;
  static constexpr int highest_peak = 15;
  static constexpr float lowest_base = -1e38F;  ///< finite, so that a masked score weighs 0

  float scales[Rows];
  float bases[Rows];
  float totals[Rows] = {};  ///< of this thread's weights alone
  float sums[Rows][Channels] = {};

  /// `scale_of(r)` takes the products of the thread's r-th row to scores in base 2.
  template <class ScaleOf>
  __device__ __forceinline__ explicit Softmax(ScaleOf scale_of) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      scales[r] = scale_of(r);
      bases[r] = lowest_base;
    }
  }

  /// Turns products into weights, in place.
  template <int Keys, class Peers = NoPeers>
  __device__ __forceinline__ void weigh(float (&products)[Rows][Keys], Peers&& peers = {}) {
    float peaks[Rows];
    bool too_high = false;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      peaks[r] = peak_of(products, r);
      too_high |= peaks[r] - bases[r] > highest_peak;
    }
    if (peers.any(too_high)) {
      peers.combine(peaks, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        const float peak = largest_in_row(peaks[r]);
        raise_base(r, peak - bases[r] > highest_peak ? peak - fresh_peak : lowest_base);
      }
    }
#pragma unroll
    for (int r = 0; r < Rows; ++r) totals[r] += exponentiate(products[r], r, bases[r], products[r]);
  }

  /// The same for a caller with registers to spare, which packs the weights in `keep(weights)`.
  /// It seeks no peak: it bets that the bases hold, and starts again if the weights say otherwise.
  template <int Keys, class Keep>
  __device__ __forceinline__ void weigh_hopefully(const float (&products)[Rows][Keys], bool first,
                                                  Keep keep) {
    float added[Rows];
    if (first) {  // there are no sums to rescale yet
#pragma unroll
      for (int r = 0; r < Rows; ++r)
        bases[r] = fmaxf(largest_in_row(peak_of(products, r)) - fresh_peak, lowest_base);
    }
#pragma unroll 1
    for (bool has_moved = first;; has_moved = true) {
      float weights[Rows][Keys];
      bool too_high = false;
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        added[r] = exponentiate(products[r], r, bases[r], weights[r]);
        too_high |= added[r] > (1 << highest_peak);
      }
      keep(weights);
      if (!__any_sync(all_lanes, too_high && !has_moved)) break;
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        const float peak = largest_in_row(peak_of(products, r));
        const bool lost = largest_in_row(added[r]) > (1 << highest_peak);
        raise_base(r, lost ? peak - fresh_peak : lowest_base);
      }
    }
#pragma unroll
    for (int r = 0; r < Rows; ++r) totals[r] += added[r];
  }

  struct Bases {
    float of[Rows];
  };

  /// For weights in FP8, whose range is too short for one base. These keys get bases of their own,
  /// and count for nothing until `add_apart`.
  template <int Keys>
  __device__ __forceinline__ Bases set_apart(const float (&products)[Rows][Keys]) {
    static_assert(RowLanes == 0b11);
    Bases own;
    bool too_high = false;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      // Three shuffles side by side take less time than two in a row.
      const float base = fmaxf(peak_of(products, r) - fresh_peak, lowest_base);
      const auto other = [&](int bits) { return __shfl_xor_sync(all_lanes, base, bits); };
      own.of[r] = fmaxf(fmaxf(base, other(1)), fmaxf(other(2), other(3)));
      too_high |= own.of[r] - bases[r] > highest_peak;
    }
    if (__any_sync(all_lanes, too_high)) {
#pragma unroll
      for (int r = 0; r < Rows; ++r) raise_base(r, own.of[r]);
    }
    return own;
  }

  __device__ __forceinline__ float weight(float product, int r, float base) const {
    return fast_exp2(fmaf(product, scales[r], -base));
  }

  /// Adds the sums under bases that were set apart. `part[r][Channels]` is this thread's share of
  /// their weights' total.
  template <int Count>
  __device__ __forceinline__ void add_apart(const float (&part)[Rows][Count], const Bases& own) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const float factor = fast_exp2(own.of[r] - bases[r]);
#pragma unroll
      for (int c = 0; c < Channels; ++c) sums[r][c] += factor * part[r][c];
      totals[r] += factor * part[r][Channels];
    }
  }

  /// Turns a row's sums into its weighted mean × `value_scale`, and returns its log2-sum-exp.
  __device__ __forceinline__ float finish(int r, float value_scale) {
    const float total = across_row(totals[r], [](float a, float b) { return a + b; });
    const float factor = total == 0 ? 0 : __fdividef(value_scale, total);
#pragma unroll
    for (float& sum : sums[r]) sum *= factor;
    return bases[r] + __log2f(total);
  }

 private:
  template <class Combine>
  __device__ __forceinline__ static float across_row(float value, Combine combine) {
#pragma unroll
    for (int bit = 1; bit < warp_size; bit *= 2) {
      if ((RowLanes & bit) != 0) value = combine(value, __shfl_xor_sync(all_lanes, value, bit));
    }
    return value;
  }

  /// This thread's largest score in a row.
  template <int Keys>
  __device__ __forceinline__ float peak_of(const float (&products)[Rows][Keys], int r) const {
    float even = products[r][0];
    float odd = products[r][1];
#pragma unroll
    for (int k = 2; k < Keys; k += 2) {
      even = fmaxf(even, products[r][k]);
      odd = fmaxf(odd, products[r][k + 1]);
    }
    return fmaxf(even, odd) * scales[r];
  }

  /// Returns the sum of the weights.
  template <int Keys>
  __device__ __forceinline__ float exponentiate(const float (&products)[Keys], int r, float base,
                                                float (&weights)[Keys]) const {
#pragma unroll
    for (int k = 0; k < Keys; ++k) weights[k] = weight(products[k], r, base);
    float total = weights[0];
#pragma unroll
    for (int k = 1; k < Keys; ++k) total += weights[k];
    return total;
  }

  __device__ __forceinline__ static float largest_in_row(float value) {
    return across_row(value, [](float a, float b) { return fmaxf(a, b); });
  }

  __device__ __forceinline__ void raise_base(int r, float least) {
    const float base = fmaxf(bases[r], least);
    const float fade = fast_exp2(bases[r] - base);
    bases[r] = base;
    totals[r] *= fade;
#pragma unroll
    for (float& sum : sums[r]) sum *= fade;
  }
};

}  // namespace octavo::attention::cuda
