#pragma once

// What the CPU ops ask of their kernels, which are compiled once for each instruction set.

#include <cstddef>
#include <cstdint>

#include "device/cpu/isa.h"
#include "ops/comparison.h"
#include "ops/cpu/panel_matrix.h"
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

inline float* row_of(const TensorView& tensor, std::int64_t row) {
  return tensor.as<float>() + row * tensor.shape[1];
}

/// out = x × (one expert's weights)ᵀ, where the rows of x are cut into tiles by `share_of`.
struct Gemm {
  const float* x;  ///< [rows, the weights' columns]
  std::int64_t rows;
  std::int64_t tiles;
  void* packed;  ///< x in the kernel's type and order, tile after tile
  const PanelMatrix& weights;
  std::int64_t expert;
  float* out;  ///< [rows, the weights' rows]
};

/// What each row of x takes of `Gemm::packed`.
inline std::int64_t packed_row_bytes(const PanelMatrix& weights, int element_bytes) {
  return weights.depth() * element_bytes + weights.panel_shape().input_notes;
}

struct LinearKernel {
  int max_tile_rows;
  int packed_bytes;  ///< for each element of x
  void (*pack)(const Gemm& gemm, std::int64_t tile);
  void (*multiply)(const Gemm& gemm, Range tiles, Range panels);
};

struct LinearKernels {
  static constexpr device::Isa widest_isa = device::Isa::avx512_bf16;

  LinearKernel bf16;
  LinearKernel f16;
  LinearKernel e4m3;
};

struct NarrowKernels {
  static constexpr device::Isa widest_isa = device::Isa::avx512_bf16;

  LinearKernel int4;
  LinearKernel int8;
  LinearKernel e2m1;
};

/// Each works on one row.
struct RowKernels {
  static constexpr device::Isa widest_isa = device::Isa::avx512;

  /// row += factor × addend.
  void (*add)(float* row, const float* addend, float factor, std::int64_t width);
  /// out = factor × row. They may be the same.
  void (*scale)(const float* row, float factor, float* out, std::int64_t width);
  float (*dot)(const float* row, const float* other, std::int64_t width);
  float (*mean_square)(const float* row, std::int64_t width);
  /// out = row / √variance × gains. They may be the same.
  void (*normalize)(const float* row, float variance, const float* gains, float* out,
                    std::int64_t width);
  void (*norm)(const Norm& args, const TensorView& out, std::int64_t row);
  /// All of `rope_append` but the write to the cache.
  void (*rotate)(const RopeAppend& args, std::int64_t token);
  /// out = activation(gates) × values, as in `Gate`.
  void (*gate)(std::optional<Activation> activation, const float* gates, const float* values,
               float* out, std::int64_t width);
  /// `gate_up` is the gate and then up, each of `width`.
  void (*clamped_gate)(ClampedSwiglu rule, const float* gate_up, float* out, std::int64_t width);
  /// row = cap × tanh(row / cap).
  void (*soft_cap)(float* row, float cap, std::int64_t width);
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
