#pragma once

#include <cstdint>
#include <iosfwd>

#include "octavo/tensor.h"

namespace octavo {

/// Real value = stored value × `value` × `per_head[kv head]`.
struct Scale {
  float value = 1.0F;
  TensorView per_head = {};  ///< optional: float32 [kv_heads] on the cache's device, any stride
};

/// What a plan needs to know of a cache. Layers with equal specs can share one plan.
struct CacheSpec {
  Device device = {};
  DType dtype = DType::e4m3;
  std::int64_t num_pages = 0;
  int page_size = 0;  ///< token slots in a page
  int num_kv_heads = 0;
  int head_dim = 0;

  friend bool operator==(const CacheSpec&, const CacheSpec&) = default;
};

std::ostream& operator<<(std::ostream& out, const CacheSpec& spec);

/// One layer's paged keys and values, in e4m3, e5m2, BF16 or FP16.
///
/// `k` and `v` are [pages, slots, kv_heads, head_dim] with the same strides. Only `head_dim` must
/// be contiguous, so an HND tensor is passed as `hnd.transpose(1, 2)`.
struct KvCache {
  TensorView k = {};
  TensorView v = {};
  Scale k_scale = {};
  Scale v_scale = {};

  /// Throws `InvalidArgument` if the views and scales do not form a cache.
  CacheSpec spec() const;
};

}  // namespace octavo
