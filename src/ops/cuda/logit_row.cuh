#pragma once

// Questions about one row of logits, each answered by a whole block in passes over the row.

#include <cmath>

#include "ops/cuda/block.cuh"

namespace octavo::ops::cuda {

constexpr int sampler_threads = 1024;

/// A token with a score, as one number: the better score is larger, and on a tie the lower id.
struct Candidate {
  unsigned long long key = 0;

  __device__ __forceinline__ static Candidate of(float score, int token) {
    return {static_cast<unsigned long long>(order_key(score)) << 32 |
            ~static_cast<unsigned>(token)};
  }
  __device__ __forceinline__ float score() const { return from_order_key(key >> 32); }
  __device__ __forceinline__ int token() const { return static_cast<int>(~key); }
};

class LogitRow {
 public:
  __device__ __forceinline__ LogitRow(const float* logits, int size)
      : logits_(logits), size_(size) {}

  __device__ __forceinline__ float operator[](int token) const { return logits_[token]; }

  /// Calls `visit(logit, token)` for this thread's share of the row, with many loads in flight.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    constexpr int batch = 16;
    for (auto first = static_cast<int>(threadIdx.x); first < size_;
         first += batch * sampler_threads) {
      float logits[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i)
        logits[i] = logits_[min(first + i * sampler_threads, size_ - 1)];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (first + i * sampler_threads < size_) visit(logits[i], first + i * sampler_threads);
      }
    }
  }

  /// The largest of `rate(logit, token)`.
  template <class Rate>
  __device__ __forceinline__ Candidate best(Rate rate) const {
    unsigned long long key = 0;
    for_each([&](float logit, int token) { key = max(key, rate(logit, token).key); });
    return {reduce_block(key, Max{})};
  }

  __device__ __forceinline__ Candidate largest() const {
    return best([](float logit, int token) { return Candidate::of(logit, token); });
  }

  template <class Term>
  __device__ __forceinline__ auto sum(Term term) const {
    decltype(term(0.0F)) total = 0;
    for_each([&](float logit, int /*token*/) { total += term(logit); });
    return reduce_block(total, Sum{});
  }

  /// The k-th largest logit, for k from 1 to the row's size, found one byte of its key at a time.
  __device__ float kth_largest(int k) const {
    __shared__ int counts[256];
    std::uint32_t prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      __syncthreads();  // the previous byte's counts have been read
      if (threadIdx.x < 256) counts[threadIdx.x] = 0;
      __syncthreads();  // the counts are cleared
      for_each([&](float logit, int /*token*/) {
        const std::uint32_t key = order_key(logit) >> shift;
        if (key >> 8 == prefix) atomicAdd(&counts[key & 255], 1);
      });
      __syncthreads();  // the counts are complete
      int byte = 255;
      for (; counts[byte] < k; --byte) k -= counts[byte];
      prefix = prefix << 8 | byte;
    }
    return from_order_key(prefix);
  }

 private:
  const float* logits_;
  int size_;
};

}  // namespace octavo::ops::cuda
