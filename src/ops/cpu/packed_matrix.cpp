#include "ops/cpu/packed_matrix.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/codec.h"
#include "device/cpu/aligned_buffer.h"

namespace octavo::ops::cpu {
namespace {

constexpr int panel_rows = PackedMatrix::panel_rows;

/// The neighbouring columns of a row that stay together in a panel.
template <class T>
constexpr int run_length = std::is_same_v<T, BFloat16> ? 2 : 1;

/// `place` is the row's first element in its panel.
template <class T>
void scatter_row(const T* row, std::int64_t columns, T* place) {
  std::int64_t column = 0;
  for (; column + run_length<T> <= columns; column += run_length<T>) {
    std::memcpy(place + column * panel_rows, row + column, run_length<T> * sizeof(T));
  }
  if (column < columns) place[column * panel_rows] = row[column];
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

PackedMatrix::PackedMatrix(WeightArena& arena, const MatrixShape& shape, DType dtype,
                           std::int64_t groups)
    : Matrix(shape),
      dtype_(dtype),
      groups_(groups),
      memory_(arena.allocate(shape.experts * panels() * panel_bytes())),
      scales_(shape.experts * panels() * groups * panel_rows) {}

void PackedMatrix::write_row(std::int64_t row, const void* elements, const float* scales) {
  const std::int64_t padded = padded_row(row);
  visit_float(dtype_, [&]<class T>(T) {
    scatter_row(static_cast<const T*>(elements), shape().columns,
                place_of<T>(memory_.get(), depth(), padded));
  });
  for (std::int64_t group = 0; group < groups_; ++group) {
    scales_[(padded / panel_rows * groups_ + group) * panel_rows + padded % panel_rows] =
        scales[group];
  }
}

void PackedMatrix::read_row(std::int64_t row, float* target) const {
  const std::int64_t padded = padded_row(row);
  if (dtype_ == DType::bf16) {
    gather_row(place_of<BFloat16>(memory_.get(), depth(), padded), shape().columns, target);
  } else {
    gather_row(place_of<Float16>(memory_.get(), depth(), padded), shape().columns, target);
  }
}

}  // namespace octavo::ops::cpu
