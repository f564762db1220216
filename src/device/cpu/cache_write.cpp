#include "device/cpu/cache_write.h"

#include "device/cpu/threads.h"

namespace octavo::device {

void write_cache(const KvCache& cache, const TensorView& k, const TensorView& v,
                 const TensorView& slots) {
  const auto kernels = kernels_for<CacheKernels>(choose_isa());
  const std::int64_t width = 2 * k.shape[1] * k.shape[2];
  for_each_row(thread_count(), slots.shape[0], width, [&](std::int64_t token) {
    const std::int64_t slot = slots.as<std::int64_t>()[token * slots.strides[0]];
    if (slot < 0) return;
    kernels.write_slot(k, token, cache.k_scale, cache.k, slot);
    kernels.write_slot(v, token, cache.v_scale, cache.v, slot);
  });
}

}  // namespace octavo::device
