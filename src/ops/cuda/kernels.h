#pragma once

// Launchers for the decoder's own kernels, on the current device. See `Ops` for what each does.
// There is at least one row, widths are multiples of 8, and head sizes of 16.

#include <cuda_runtime_api.h>

#include "ops/ops.h"

namespace octavo::ops::cuda {

/// The most rows of x that `multiply_widened` takes.
constexpr int max_widened_tokens = 64;

/// out = x × (weights × scales)ᵀ, for 16-bit `x` and e4m3 `weights` whose width is a multiple
/// of 16.
struct WidenedProduct {
  TensorView x;
  TensorView weights;
  const float* scales;  ///< that of a row and a group is at group × `group_stride` + row
  std::int64_t group_stride;
  TensorView out;  ///< of `x`'s type, or float32
};

void fill_random(const TensorView& matrix, float deviation, std::uint64_t seed,
                 cudaStream_t stream);
void fill_placeholders(const TensorView& tokens, const Sample* previous, cudaStream_t stream);
void gather_rows(const TensorView& x, const TensorView& rows, const TensorView& out,
                 cudaStream_t stream);
void add_and_norm(const TensorView& residual, const Result& update, const TensorView& weight,
                  float epsilon, const Operand& out, cudaStream_t stream);
void silu_and_multiply(const Result& gate_up, const Operand& out, cudaStream_t stream);
/// out = x, which it may overwrite.
void convert_rows(const Result& x, const Operand& out, cudaStream_t stream);
/// out = codes × scales, which lie as in `WidenedProduct`.
void widen_weights(const TensorView& codes, const float* scales, std::int64_t group_stride,
                   const TensorView& out, cudaStream_t stream);
void multiply_widened(const WidenedProduct& product, cudaStream_t stream);
void compare(const TensorView& reference, const TensorView& logits, const TensorView& targets,
             Comparison* out, cudaStream_t stream);
void rope_and_append(const RopeAndAppend& args, cudaStream_t stream);
void sample(const TensorView& logits, const TensorView& scratch, const SampleRule* rules,
            Sample* samples, cudaStream_t stream);

}  // namespace octavo::ops::cuda
