#pragma once

#include <cstddef>

#include "attention/costs.h"
#include "attention/cuda/params.h"
#include "octavo/attention.h"

namespace octavo::attention::cuda {

/// A compiled attention kernel. It takes one `Params`, on a grid of (team members, teams), and each
/// of a block's warpgroups has a queue of narrow tiles.
struct Kernel {
  const char* family = nullptr;
  const void* entry = nullptr;
  int threads = 0;
  std::size_t shared_bytes = 0;
  int blocks = 0;  ///< that a multiprocessor runs at once
  Stages stages = {};
  int head_dim = 0;  ///< smaller heads are padded to this
  Math math = Math::exact;
  bool starts_early = false;  ///< it waits for the previous kernel itself, once it is set up
  int medium_rows = 0;        ///< as in `PlannerModel`
  TileCost narrow = {};
  TileCost wide = {};
};

/// The fastest kernel for the cache and its device, unless OCTAVO_CUDA_ISA names another, loaded
/// onto that device. The choices for one cache have the same tiles and grid, so they can run each
/// other's plans.
Kernel choose_kernel(const CacheSpec& spec, Math math, Scoring scoring);

template <class Tile>
constexpr TileCost narrow_cost(Speed speed) {
  const float bytes = 2.0F * Tile::key_step * Tile::row_bytes;
  return {Tile::rows, Tile::key_step, bytes / speed.rate, speed.start, speed.partial};
}

template <class Tile>
constexpr TileCost wide_cost(Speed speed) {
  const float operations = 4.0F * Tile::rows * Tile::key_step * Tile::head_dim;
  return {Tile::rows, Tile::key_step, operations / speed.rate, speed.start, speed.partial};
}

// Each gives the kernel for the smallest power of two, from 64 on, that holds `head_dim`.

namespace sm80 {
constexpr int max_head_dim = 512;

/// Its rings fit a multiprocessor with that much shared memory.
template <DType Format, Scoring Kind>
Kernel kernel_for(int head_dim, std::size_t multiprocessor_bytes);
}  // namespace sm80

namespace sm90 {
constexpr int max_head_dim = 256;

template <DType Format, Math Mode, Scoring Kind>
Kernel kernel_for(int head_dim);
}  // namespace sm90

}  // namespace octavo::attention::cuda
