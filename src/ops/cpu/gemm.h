#pragma once

#include <span>
#include <vector>

#include "device/cpu/aligned_buffer.h"
#include "ops/cpu/kernels.h"

namespace octavo::ops::cpu {

/// Cuts GEMMs into tasks and shares those among threads. A dense GEMM is a grouped one with a
/// single group. All groups run in one parallel loop, so no thread waits between two experts.
class GemmRunner {
 public:
  GemmRunner(device::Isa isa, int threads)
      : kernels_(device::kernels_for<LinearKernels>(isa)),
        narrow_(device::kernels_for<NarrowKernels>(isa)),
        threads_(threads) {}

  /// out = x × weightsᵀ.
  void run(const TensorView& x, const Matrix& weights, const TensorView& out);
  /// The same for each group's rows, with its expert's weights. No group is empty.
  void run(const TensorView& x, const Matrix& stack, std::span<const RowGroup> groups,
           const TensorView& out);

 private:
  /// A band of tiles, which stays in its core's L2 cache, through a range of panels.
  struct Task {
    const Gemm* gemm;
    Range tiles;
    Range panels;
  };

  struct Tile {
    const Gemm* gemm;
    std::int64_t index;
  };

  const LinearKernel& kernel_for(const PanelMatrix& weights) const;
  void add_tasks(const Gemm& gemm);

  LinearKernels kernels_;
  NarrowKernels narrow_;
  int threads_;
  // These hold nothing between calls, and only stay to spare allocations.
  device::AlignedBuffer packed_;
  std::vector<Gemm> gemms_;
  std::vector<Tile> tiles_;
  std::vector<Task> tasks_;
};

}  // namespace octavo::ops::cpu
