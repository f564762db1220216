#pragma once

#include "core/float_divisor.h"
#include "device/cuda/elements.cuh"
#include "device/cuda/pages.h"

namespace octavo::device::cuda {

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

/// Where one token's key or value goes, for one head.
class HeadWriter {
 public:
  __device__ __forceinline__ HeadWriter(const Pages& cache, Half half, std::int64_t slot,
                                        int kv_head)
      : cache_(cache), scale_((half == Half::k ? cache.k_scale : cache.v_scale).at(kv_head)) {
    if (slot < 0 || slot >= cache.slots) return;
    const int page_size = cache.page_size.value();
    const std::uint64_t place = cache.place(static_cast<std::uint32_t>(slot / page_size),
                                            static_cast<std::uint32_t>(slot % page_size));
    head_ =
        (half == Half::k ? cache.k : cache.v) + place * cache.grain + kv_head * cache.head_stride;
  }

  /// A slot outside the pool is never written.
  __device__ __forceinline__ bool is_in_pool() const { return head_ != nullptr; }
  __device__ __forceinline__ float scale() const { return scale_.value(); }

  /// Quantises the eight channels from `channel` on.
  __device__ __forceinline__ void write(int channel, Octet octet) const {
    if (!is_in_pool()) return;
#pragma unroll
    for (float& value : octet.values) value = scale_.quotient(value);
    store_saturated(head_ + channel * cache_.element_bytes, cache_.dtype, octet);
  }

 private:
  const Pages& cache_;
  FloatDivisor scale_;
  std::byte* head_ = nullptr;
};

}  // namespace octavo::device::cuda
