#pragma once

// A paged KV cache as kernels address it.

#include <cstddef>
#include <cstdint>

#include "core/integer.h"
#include "octavo/kv_cache.h"

namespace octavo::device::cuda {

struct HeadScale {
  float value = 1;
  const float* per_head = nullptr;
  std::int64_t stride = 0;

  static HeadScale of(const Scale& scale) {
    const TensorView& heads = scale.per_head;
    return {scale.value, heads ? heads.as<float>() : nullptr, heads.strides[0]};
  }

  OCTAVO_HOST_DEVICE float at(int kv_head) const {
    return per_head == nullptr ? value : value * per_head[kv_head * stride];
  }
};

enum class Half : std::uint8_t { k, v };

/// A cache as a kernel sees it.
struct Pages {
  std::byte* k = nullptr;
  std::byte* v = nullptr;
  std::uint32_t grain = 0;  ///< in bytes. Counted in grains, a slot's place fits 32 bits
  std::uint32_t page_grains = 0;
  std::uint32_t slot_grains = 0;
  std::int64_t head_stride = 0;  ///< in bytes
  std::int64_t slots = 0;        ///< in the whole pool
  Divisor page_size = Divisor();
  int kv_heads = 0;
  int head_dim = 0;
  int element_bytes = 0;
  DType dtype = DType::e4m3;
  HeadScale k_scale = {};
  HeadScale v_scale = {};

  /// Throws if the kernels cannot copy the cache's rows 16 bytes at a time.
  static Pages of(const char* operation, const KvCache& cache);

  /// Where a slot's first head starts in K and in V, in grains.
  OCTAVO_HOST_DEVICE std::uint32_t place(std::uint32_t page, std::uint32_t slot) const {
    return page * page_grains + slot * slot_grains;
  }
};

/// Throws unless every row of `view` starts on a multiple of 16 bytes.
void require_aligned(const char* operation, const char* name, const TensorView& view);

}  // namespace octavo::device::cuda
