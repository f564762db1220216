#include "ops/cpu/gemm.h"

#include <algorithm>
#include <numeric>

#include "device/cpu/threads.h"

namespace octavo::ops::cpu {

void GemmRunner::run(const TensorView& x, const Matrix& weights, const TensorView& out) {
  const RowGroup all = {.expert = 0, .first_row = 0, .rows = static_cast<std::int32_t>(x.shape[0])};
  if (all.rows > 0) run(x, weights, {&all, 1}, out);
}

void GemmRunner::run(const TensorView& x, const Matrix& stack, std::span<const RowGroup> groups,
                     const TensorView& out) {
  const PanelMatrix& weights = PanelMatrix::of(stack);
  const LinearKernel& kernel = kernel_for(weights);
  const std::int64_t row_bytes = packed_row_bytes(weights, kernel.packed_bytes);
  auto* packed = packed_.reserve<std::byte>(x.shape[0] * row_bytes);
  gemms_.clear();
  for (const RowGroup& group : groups) {
    gemms_.push_back({.x = row_of(x, group.first_row),
                      .rows = group.rows,
                      .tiles = ceil_div(group.rows, kernel.max_tile_rows),
                      .packed = packed + group.first_row * row_bytes,
                      .weights = weights,
                      .expert = group.expert,
                      .out = row_of(out, group.first_row)});
  }
  tiles_.clear();
  for (const Gemm& gemm : gemms_) {
    for (std::int64_t tile = 0; tile < gemm.tiles; ++tile) tiles_.push_back({&gemm, tile});
  }
  tasks_.clear();
  for (const Gemm& gemm : gemms_) add_tasks(gemm);
  if (tasks_.empty()) return;

  const std::int64_t tile_elements = ceil_div(x.shape[0], std::ssize(tiles_)) * weights.depth();
  device::for_each_row(threads_, std::ssize(tiles_), tile_elements,
                       [&](std::int64_t i) { kernel.pack(*tiles_[i].gemm, tiles_[i].index); });
  device::parallel_for(threads_, std::ssize(tasks_), [&](std::int64_t i, int /*thread*/) {
    kernel.multiply(*tasks_[i].gemm, tasks_[i].tiles, tasks_[i].panels);
  });
}

const LinearKernel& GemmRunner::kernel_for(const PanelMatrix& weights) const {
  switch (weights.elements()) {
    case Elements::bf16: return kernels_.bf16;
    case Elements::f16: return kernels_.f16;
    case Elements::e4m3: return kernels_.e4m3;
    case Elements::int4: return narrow_.int4;
    case Elements::int8: return narrow_.int8;
    case Elements::e2m1: break;
  }
  return narrow_.e2m1;
}

void GemmRunner::add_tasks(const Gemm& gemm) {
  constexpr std::int64_t band_bytes = 384 << 10;
  constexpr std::int64_t min_band_rows = 96;  // or the weights would be read too often
  constexpr std::int64_t min_task_weights = 32 << 10;
  constexpr std::int64_t tasks_per_thread = 8;
  const PanelMatrix& weights = gemm.weights;
  const std::int64_t packed_bytes = gemm.rows * weights.depth() * kernel_for(weights).packed_bytes;
  const std::int64_t bands =
      std::min(ceil_div(packed_bytes, band_bytes), ceil_div(gemm.rows, min_band_rows));
  // Streaming wants long ranges: the fewest that give every thread as many. Arithmetic wants tasks
  // to spare for a thread that ends early, and each GEMM gets its tiles' share of those.
  const std::int64_t wanted = gemm.tiles <= 2 ? threads_ / std::gcd(std::ssize(gemms_), threads_)
                                              : ceil_div(tasks_per_thread * threads_ * gemm.tiles,
                                                         std::ssize(tiles_) * bands);
  const std::int64_t worthwhile =
      ceil_div(gemm.tiles * weights.shape().rows * weights.depth(), min_task_weights);
  const std::int64_t ranges = std::min({weights.panels(), wanted, worthwhile});
  for (std::int64_t task = 0; task < bands * ranges; ++task) {
    tasks_.push_back({.gemm = &gemm,
                      .tiles = share_of(gemm.tiles, bands, task / ranges),
                      .panels = share_of(weights.panels(), ranges, task % ranges)});
  }
}

}  // namespace octavo::ops::cpu
