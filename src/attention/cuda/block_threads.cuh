#pragma once

#include <cstdint>
#include <cstring>

#include "device/cuda/ptx.cuh"

namespace octavo::attention::cuda {

/// A thread block as the planner's `Threads`: see `OneThread`.
template <int Size>
class BlockThreads {
 public:
  static constexpr int warp_size = device::cuda::warp_size;
  static constexpr int warps = Size / warp_size;

  struct Shared {
    std::int64_t warp_sums[warps][3];
  };

  __device__ __forceinline__ explicit BlockThreads(Shared& shared) : shared_(shared) {}

  template <class Work>
  __device__ __forceinline__ void for_each(int count, Work work) const {
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < count; i += Size) work(i);
    __syncthreads();  // all of the work can be read
  }

  template <class ValueOf, class Store>
  __device__ __forceinline__ auto scan(int count, ValueOf value_of, Store store) const {
    using Value = decltype(value_of(0));
    static_assert(sizeof(Value) <= sizeof(shared_.warp_sums[0]) && sizeof(Value) % 4 == 0);
    const int warp = static_cast<int>(threadIdx.x) / warp_size;
    Value total = {};
#pragma unroll 1
    for (int first = 0; first < count; first += Size) {
      const int i = first + static_cast<int>(threadIdx.x);
      const Value value = i < count ? value_of(i) : Value{};
      const Value through = scan_lanes(value, warp_size);
      if (lane() == warp_size - 1) memcpy(shared_.warp_sums[warp], &through, sizeof(Value));
      __syncthreads();  // every warp's sum is there

      Value through_warp = {};  // lane l has it for warp l
      if (lane() < warps) memcpy(&through_warp, shared_.warp_sums[lane()], sizeof(Value));
      through_warp = scan_lanes(through_warp, warps);
      const Value before = total + sum_before(through_warp, warp) + sum_before(through, lane());
      if (i < count) store(i, before, value);
      total = total + from_lane(through_warp, warps - 1);
      __syncthreads();  // the warps' sums are free again, and what was stored can be read
    }
    return total;
  }

  template <class ValueOf>
  __device__ __forceinline__ auto sum(int count, ValueOf value_of) const {
    using Value = decltype(value_of(0));
    return scan(count, value_of, [](int, const Value&, const Value&) {});
  }

 private:
  __device__ __forceinline__ static int lane() { return static_cast<int>(threadIdx.x) % warp_size; }

  /// Any value if `source` is negative.
  template <class Value>
  __device__ __forceinline__ static Value from_lane(Value value, int source) {
    unsigned words[sizeof(Value) / 4];
    memcpy(words, &value, sizeof(Value));
#pragma unroll
    for (unsigned& word : words) word = __shfl_sync(device::cuda::all_lanes, word, source);
    memcpy(&value, words, sizeof(Value));
    return value;
  }

  /// Gives each of the first `lanes` the sum of the values up to its own.
  template <class Value>
  __device__ __forceinline__ static Value scan_lanes(Value value, int lanes) {
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      const Value earlier = from_lane(value, lane() - distance);
      if (lane() >= distance) value = earlier + value;
    }
    return value;
  }

  template <class Value>
  __device__ __forceinline__ static Value sum_before(Value scanned, int index) {
    const Value previous = from_lane(scanned, index - 1);
    return index > 0 ? previous : Value{};
  }

  Shared& shared_;
};

}  // namespace octavo::attention::cuda
