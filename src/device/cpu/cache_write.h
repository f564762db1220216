#pragma once

// The CPU's write to a KV cache, which attention and the decoder's ops share.

#include <cstdint>

#include "device/cpu/isa.h"
#include "octavo/kv_cache.h"

namespace octavo::device {

inline float scale_of(const Scale& scale, int kv_head) {
  const TensorView& heads = scale.per_head;
  return heads ? scale.value * heads.as<float>()[kv_head * heads.strides[0]] : scale.value;
}

/// Quantises `k` and `v` [tokens, kv_heads, head_dim] into their int64 `slots`, and skips negative
/// ones. The arguments are trusted.
void write_cache(const KvCache& cache, const TensorView& k, const TensorView& v,
                 const TensorView& slots);

struct CacheKernels {
  static constexpr Isa widest_isa = Isa::avx512;

  /// Quantises every head of `rows[token]` into one slot of `pool`, which is a cache's K or V.
  void (*write_slot)(const TensorView& rows, std::int64_t token, const Scale& scale,
                     const TensorView& pool, std::int64_t slot);
};

}  // namespace octavo::device
