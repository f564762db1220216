#include "ops/cpu/packed_matrix.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "core/codec.h"
#include "device/cpu/aligned_buffer.h"
#include "device/cpu/threads.h"

namespace octavo::ops::cpu {
namespace {

constexpr int panel_rows = PackedMatrix::panel_rows;

/// The neighbouring columns of a row that stay together in a panel.
template <class T>
constexpr int run_length = std::is_same_v<T, BFloat16> ? 2 : 1;

/// `place` is the row's first element in its panel.
template <class T>
void scatter_row(const std::byte* row, std::int64_t depth, T* place) {
  for (std::int64_t column = 0; column < depth; column += run_length<T>) {
    std::memcpy(place + column * panel_rows, row + column * sizeof(T), run_length<T> * sizeof(T));
  }
}

template <class T>
void gather_row(const T* place, std::int64_t columns, float* row) {
  for (std::int64_t column = 0; column < columns; ++column) {
    const std::int64_t within = column % run_length<T>;
    row[column] = static_cast<float>(place[(column - within) * panel_rows + within]);
  }
}

template <class T>
T* place_of(void* matrix, std::int64_t depth, std::int64_t row) {
  const std::int64_t within = row % panel_rows;
  return static_cast<T*>(matrix) + (row - within) * depth + within * run_length<T>;
}

}  // namespace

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

PackedMatrix::PackedMatrix(WeightArena& arena, DType dtype, std::int64_t rows, std::int64_t columns,
                           const RowSource& source, int threads)
    : dtype_(dtype), rows_(rows), columns_(columns), memory_(arena.allocate(bytes())) {
  std::vector staged(threads, std::vector<std::byte>(depth() * size_of(dtype)));
  // One range of panels a thread, so that two seldom wait for the same huge page to be zeroed.
  const std::int64_t share = ceil_div(panels(), threads) * panel_rows;
  device::parallel_for(threads, threads, [&](std::int64_t task, int thread) {
    std::byte* elements = staged[thread].data();
    for (std::int64_t row = task * share; row < std::min(rows, (task + 1) * share); ++row) {
      source(row, elements);
      visit_float(dtype, [&]<class T>(T) {
        scatter_row(elements, depth(), place_of<T>(memory_.get(), depth(), row));
      });
    }
  });
}

void PackedMatrix::set_scales(std::span<const float> scales) {
  groups_ = std::ssize(scales) / rows_;
  scales_.assign(panels() * groups_ * panel_rows, 0);
  for (std::int64_t row = 0; row < rows_; ++row) {
    for (std::int64_t group = 0; group < groups_; ++group) {
      scales_[(row / panel_rows * groups_ + group) * panel_rows + row % panel_rows] =
          scales[row * groups_ + group];
    }
  }
}

void PackedMatrix::read_row(std::int64_t row, float* target) const {
  if (dtype_ == DType::bf16) {
    gather_row(place_of<BFloat16>(memory_.get(), depth(), row), columns_, target);
  } else {
    gather_row(place_of<Float16>(memory_.get(), depth(), row), columns_, target);
  }
}

}  // namespace octavo::ops::cpu
