#pragma once

// What the CPU ops ask of their kernels, which are compiled once for each instruction set.

#include <cstddef>
#include <cstdint>

#include "device/cpu/isa.h"
#include "ops/cpu/packed_matrix.h"
#include "ops/ops.h"

namespace octavo::ops::cpu {

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
};

/// Part `index` of `count` things that are cut into `parts` nearly equal ranges.
constexpr Range share_of(std::int64_t count, std::int64_t parts, std::int64_t index) {
  return {count * index / parts, count * (index + 1) / parts};
}

/// out = x × weightsᵀ, where the rows of x are cut into tiles by `share_of`.
struct Product {
  const float* x;  ///< [rows, weights.columns()]
  std::int64_t rows;
  std::int64_t tiles;
  void* packed;  ///< x in the kernel's type, each tile as [chunks, its rows, chunk_columns]
  const PackedMatrix& weights;
  float* out;  ///< [rows, weights.rows()]
};

struct LinearKernel {
  int max_tile_rows;
  int packed_bytes;  ///< for each element of x
  void (*pack)(const Product& product, std::int64_t tile);
  void (*multiply)(const Product& product, Range tiles, Range panels);
};

struct LinearKernels {
  static constexpr device::Isa widest_isa = device::Isa::avx512_bf16;

  LinearKernel bf16;
  LinearKernel f16;
  LinearKernel e4m3;
};

/// Each works on one row.
struct RowKernels {
  static constexpr device::Isa widest_isa = device::Isa::avx512;

  /// `update` may be null, or `out`.
  void (*add_and_norm)(float* residual, const float* update, const float* weight, float epsilon,
                       float* out, std::int64_t width);
  /// All of `rope_and_append` but the write to the cache.
  void (*rotate)(const RopeAndAppend& args, std::int64_t token);
  void (*silu_and_multiply)(const float* gate, const float* up, float* out, std::int64_t width);
  /// How many magnitudes exceed `limit`.
  int (*count_above)(const float* row, std::int64_t width, float limit);
  Comparison (*compare)(const float* reference, const float* logits, std::int64_t vocabulary,
                        std::int32_t target);
};

struct SamplerRow {
  const float* logits;  ///< [vocabulary]
  float* edited;        ///< scratch: [vocabulary]
  float* candidates;    ///< scratch: [vocabulary], and a cache line more
  int vocabulary;
};

struct SamplerKernels {
  static constexpr device::Isa widest_isa = device::Isa::avx512;

  void (*sample)(const SamplerRow& row, const SampleRule& rule, Sample& sample);
};

}  // namespace octavo::ops::cpu
