#include "ops/cpu/packed_matrix.h"

#include <cstring>

#include "core/codec.h"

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

Elements elements_of(DType dtype) {
  if (dtype == DType::e4m3) return Elements::e4m3;
  return dtype == DType::bf16 ? Elements::bf16 : Elements::f16;
}

PanelShape panel_of(std::int64_t columns, DType dtype) {
  const std::int64_t depth = round_up(columns, PackedMatrix::chunk_columns);
  return {.rows = panel_rows, .depth = depth, .bytes = depth * panel_rows * size_of(dtype)};
}

}  // namespace

PackedMatrix::PackedMatrix(WeightArena& arena, const MatrixShape& shape, DType dtype,
                           std::int64_t groups)
    : PanelMatrix(arena, shape, elements_of(dtype), panel_of(shape.columns, dtype)),
      dtype_(dtype),
      groups_(groups),
      scales_(shape.experts * panels() * groups * panel_rows) {}

void PackedMatrix::write_row(std::int64_t row, const void* elements, const float* scales) {
  const std::int64_t padded = padded_row(row);
  visit_float(dtype_, [&]<class T>(T) {
    scatter_row(static_cast<const T*>(elements), shape().columns,
                place_of<T>(memory(), depth(), padded));
  });
  for (std::int64_t group = 0; group < groups_; ++group) {
    scales_[(padded / panel_rows * groups_ + group) * panel_rows + padded % panel_rows] =
        scales[group];
  }
}

void PackedMatrix::read_row(std::int64_t row, float* target) const {
  const std::int64_t padded = padded_row(row);
  if (dtype_ == DType::bf16) {
    gather_row(place_of<BFloat16>(memory(), depth(), padded), shape().columns, target);
  } else {
    gather_row(place_of<Float16>(memory(), depth(), padded), shape().columns, target);
  }
}

}  // namespace octavo::ops::cpu
