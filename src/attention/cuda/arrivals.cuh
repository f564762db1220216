#pragma once

// How the parts of a result agree on who merges them.

#include "device/cuda/ptx.cuh"

namespace octavo::attention::cuda {

/// Adds to a word in global memory and returns what it held. What this thread has written or seen
/// is visible to later arrivals, and what earlier ones had is visible to it.
__device__ __forceinline__ unsigned add_arrival(unsigned* word, unsigned amount) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(word), "r"(amount)
               : "memory");
  return before;
}

/// For the many splits of a long tile: a word in global memory that is 0 between launches. Its low
/// half counts the splits that have arrived, and its high half has a bit for each share of the
/// merge that was handed back.
class SharedMerge {
 public:
  static constexpr int max_shares = 16;

  __device__ __forceinline__ SharedMerge(unsigned* word, int splits)
      : word_(word), splits_(splits) {}

  /// For one thread of a split whose results are written. Returns a bit for each share that it must
  /// merge, once all splits' results can be read.
  ///
  /// The last to arrive takes share 0, the one before it share 1, and so on. Those wait for the
  /// last, but not for long: it may need their multiprocessor to start at all. It then takes their
  /// shares too.
  __device__ __forceinline__ unsigned arrive(int shares) const {
    const unsigned before = add_arrival(word_, 1);
    const int later = splits_ - 1 - arrived(before);
    if (later == 0) {
      asm volatile("st.release.gpu.global.u32 [%0], 0;" ::"l"(word_) : "memory");
      return 1 | before >> max_shares;
    }
    if (later >= shares) return 0;
    const unsigned own = 1U << later;
    for (const auto start = static_cast<unsigned>(clock());;) {
      const unsigned seen = read();
      if (seen == 0 || arrived(seen) == splits_) return own;
      const bool is_late = static_cast<unsigned>(clock()) - start > patience_cycles;
      if (is_late && atomicCAS(word_, seen, seen | own << max_shares) == seen) return 0;
    }
  }

 private:
  static constexpr unsigned patience_cycles = 16000;

  __device__ __forceinline__ static int arrived(unsigned word) {
    return static_cast<int>(word % (1U << max_shares));
  }

  __device__ __forceinline__ unsigned read() const {
    unsigned word;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(word_) : "memory");
    return word;
  }

  unsigned* word_;
  int splits_;
};

}  // namespace octavo::attention::cuda
