// Quantises new keys and values into the cache. Compiled once for each instruction set.

#include "device/cpu/cache_write.h"
#include "device/cpu/simd_codec.h"

namespace octavo::device {
OCTAVO_SIMD_BEGIN
namespace {

template <class From, class To>
void quantise(const From* source, float scale, To* target, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += simd::lanes) {
    simd::store(simd::load(source + i, count - i) / scale, target + i, count - i);
  }
}

void write_slot(const TensorView& rows, std::int64_t token, const Scale& scale,
                const TensorView& pool, std::int64_t slot) {
  const std::int64_t page_size = pool.shape[1];
  const std::int64_t offset =
      slot / page_size * pool.strides[0] + slot % page_size * pool.strides[1];
  visit_float(rows.dtype, [&]<class From>(From) {
    visit_float(pool.dtype, [&]<class To>(To) {
      if constexpr (sizeof(From) >= 2 && sizeof(To) <= 2) {
        for (int head = 0; head < rows.shape[1]; ++head) {
          quantise(rows.as<From>() + token * rows.strides[0] + head * rows.strides[1],
                   scale_of(scale, head), pool.as<To>() + offset + head * pool.strides[2],
                   rows.shape[2]);
        }
      }
    });
  });
}

}  // namespace

constexpr CacheKernels cache_kernels = {.write_slot = write_slot};

OCTAVO_SIMD_END
}  // namespace octavo::device

OCTAVO_EXPORT_KERNELS(device::CacheKernels, device::cache_kernels)
