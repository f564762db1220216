#pragma once

#include "attention/cuda/params.h"
#include "device/cuda/elements.cuh"

namespace octavo::attention::cuda {

using device::cuda::Octet;

/// Rounds to nearest even, saturates, and keeps NaN.
__device__ __forceinline__ void store_saturated(std::byte* target, DType dtype, Octet octet) {
  if (dtype == DType::f16 || dtype == DType::bf16) {
    const float largest = dtype == DType::f16 ? 65504.0F : 0x1.fep127F;
#pragma unroll
    for (float& value : octet.values) {
      if (fabsf(value) > largest) value = copysignf(largest, value);
    }
    octet.store(target, dtype, 0);
    return;
  }
  const auto pair = [&](int i) -> std::uint32_t {
    return __nv_cvt_float2_to_fp8x2({octet[i], octet[i + 1]}, __NV_SATFINITE,
                                    dtype == DType::e4m3 ? __NV_E4M3 : __NV_E5M2);
  };
  *reinterpret_cast<uint2*>(target) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

/// Quantises eight channels of one token's key or value. A slot outside the pool is skipped.
__device__ __forceinline__ void write_to_cache(const Pages& cache, Half half, std::int64_t slot,
                                               int kv_head, int channel, Octet octet) {
  if (slot < 0 || slot >= cache.slots) return;
  const float scale = half == Half::k ? cache.k_scale.at(kv_head) : cache.v_scale.at(kv_head);
#pragma unroll
  for (float& value : octet.values) value /= scale;
  const int page_size = cache.page_size.value();
  const std::uint64_t place = cache.place(static_cast<std::uint32_t>(slot / page_size),
                                          static_cast<std::uint32_t>(slot % page_size));
  const std::int64_t in_slot = kv_head * cache.head_stride + channel * cache.element_bytes;
  store_saturated((half == Half::k ? cache.k : cache.v) + place * cache.grain + in_slot,
                  cache.dtype, octet);
}

}  // namespace octavo::attention::cuda
