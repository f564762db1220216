#include "ops/cpu/panel_matrix.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "device/cpu/aligned_buffer.h"

namespace octavo::ops::cpu {

device::Allocation WeightArena::allocate(std::size_t bytes) {
  constexpr std::size_t huge_page = 2 << 20;
  constexpr std::size_t min_slab = 64 << 20;  // only what is touched becomes resident
  bytes = round_up(bytes, device::cache_line_bytes);
  if (bytes > free_) {
    const std::size_t usable = round_up(std::max(bytes, min_slab), huge_page);
    std::size_t mapped = usable + huge_page;
    slab_ = device::open_cpu()->allocate(mapped);
    void* start = slab_.get();
    next_ = static_cast<std::byte*>(std::align(huge_page, usable, start, mapped));
    free_ = usable;
#ifdef MADV_HUGEPAGE
    madvise(next_, usable, MADV_HUGEPAGE);  // only a hint: small pages work too
#endif
  }
  device::Allocation part(slab_, next_);
  next_ += bytes;
  free_ -= bytes;
  return part;
}

}  // namespace octavo::ops::cpu
