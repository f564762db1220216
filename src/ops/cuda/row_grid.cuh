#pragma once

// How the kernels that make one pass over rows of activations are launched.

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/integer.h"
#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "ops/activations.h"
#include "ops/cuda/block.cuh"

namespace octavo::ops::cuda {

constexpr int row_threads = 256;
constexpr int max_row_threads = 1024;
/// The octets that a thread holds, if it has more than one.
constexpr int most_held = 4;

/// A block for each row (x) and each `row_threads` octets of it (y).
inline Launch grid_over(const TensorView& matrix) {
  return {{static_cast<unsigned>(matrix.shape[0]),
           static_cast<unsigned>(ceil_div(matrix.shape[1], row_threads * Octet::size))},
          row_threads};
}

/// A block for each row, with a thread for each of its octets.
inline Launch thread_for_each_octet(const Operand& out) {
  return {static_cast<unsigned>(out.rows()),
          static_cast<int>(round_up(out.width() / Octet::size, warp_size))};
}

__device__ __forceinline__ std::int64_t grid_row() { return blockIdx.x; }
__device__ __forceinline__ int grid_column() {
  return static_cast<int>(blockIdx.y * row_threads + threadIdx.x) * Octet::size;
}

/// Calls `function` with `rounding` as a constant.
template <class Function>
void with_rounding(Rounding rounding, Function function) {
  using enum Rounding;
  switch (rounding) {
    case none: return function(std::integral_constant<Rounding, none>{});
    case fixed: return function(std::integral_constant<Rounding, fixed>{});
    case per_row: return function(std::integral_constant<Rounding, per_row>{});
    case per_group: return function(std::integral_constant<Rounding, per_group>{});
  }
}

/// Few rows want the most threads on each. Many want small blocks whose threads hold several
/// octets, so that several blocks share a multiprocessor and one's loads hide another's barriers.
inline bool has_many_rows(const Operand& out) { return out.rows() > 512; }

/// A whole long row takes up to 1,024 threads, and a multiprocessor runs only one such block.
constexpr int most_wide_blocks = 128;

/// Calls `start(rounding, held, launch)` with a kernel's constants and a block for each row of
/// `out`.
template <class Start>
void launch_whole_rows(const Operand& out, bool holds_several, Start start) {
  const auto rows = static_cast<unsigned>(out.rows());
  const int octets = static_cast<int>(out.width()) / Octet::size;
  const int block = round_up(ceil_div(octets, holds_several ? most_held : 1), warp_size);
  with_rounding(out.format.rounding, [&](auto kind) {
    if (octets <= block && block <= max_row_threads) {
      start(kind, std::integral_constant<int, 1>{}, Launch{rows, block});
    } else {
      start(kind, std::integral_constant<int, most_held>{},
            Launch{rows, std::min(block, max_row_threads)});
    }
  });
}

/// The same for a kernel that only needs a whole row to find its scale.
template <class Start>
void launch_rows(const Operand& out, Start start) {
  if (out.format.rounding == Rounding::per_row || has_many_rows(out)) {
    return launch_whole_rows(out, out.rows() > most_wide_blocks, start);
  }
  with_rounding(out.format.rounding, [&](auto kind) {
    start(kind, std::integral_constant<int, 1>{}, grid_over(out.elements));
  });
}

}  // namespace octavo::ops::cuda
