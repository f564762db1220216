#include "device/cuda/pages.h"

#include <numeric>

#include "core/check.h"

namespace octavo::device::cuda {

void require_aligned(const char* operation, const char* name, const TensorView& view) {
  require(reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0, operation, ": on a GPU, ", name,
          " must be aligned to 16 bytes, but it starts at ", view.data);
  for (int axis = 0; axis + 1 < view.rank; ++axis) {
    const std::int64_t bytes = view.strides[axis] * size_of(view.dtype);
    require(view.shape[axis] == 1 || bytes % 16 == 0, operation, ": on a GPU, ", name,
            " must be aligned to 16 bytes, but the stride of its axis ", axis, " is ", bytes);
  }
}

Pages Pages::of(const char* operation, const KvCache& cache) {
  const TensorView& k = cache.k;
  const int element = size_of(k.dtype);
  require(k.shape[3] * element % 16 == 0, operation, ": head_dim is ", k.shape[3],
          ", but on a GPU a ", k.dtype, " cache needs a multiple of ", 16 / element);
  require_aligned(operation, "the cache's k", k);
  require_aligned(operation, "the cache's v", cache.v);
  const auto stride = [&](int axis) { return k.shape[axis] == 1 ? 0 : k.strides[axis] * element; };
  require(stride(0) >= 0 && stride(1) >= 0, operation, ": on a GPU, the cache's page and slot ",
          "strides cannot be negative, but they are ", k.strides[0], " and ", k.strides[1]);
  const std::int64_t grain = std::gcd(std::gcd(stride(0), stride(1)), 1 << 20);
  const std::int64_t span = k.shape[0] * stride(0) + k.shape[1] * stride(1);
  require(span / grain <= UINT32_MAX, operation, ": the cache's k spans ", span >> 30,
          " GiB, so on a GPU its page and slot strides must be multiples of more than ", grain,
          " bytes; pad its slots");
  return {.k = k.as<std::byte>(),
          .v = cache.v.as<std::byte>(),
          .grain = static_cast<std::uint32_t>(grain),
          .page_grains = static_cast<std::uint32_t>(stride(0) / grain),
          .slot_grains = static_cast<std::uint32_t>(stride(1) / grain),
          .head_stride = k.strides[2] * element,
          .slots = k.shape[0] * k.shape[1],
          .page_size = Divisor(static_cast<int>(k.shape[1])),
          .kv_heads = static_cast<int>(k.shape[2]),
          .head_dim = static_cast<int>(k.shape[3]),
          .element_bytes = element,
          .dtype = k.dtype,
          .k_scale = HeadScale::of(cache.k_scale),
          .v_scale = HeadScale::of(cache.v_scale)};
}

}  // namespace octavo::device::cuda
