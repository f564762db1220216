#pragma once

// Launchers for the decoder's own kernels, on the current device. See `Ops` for what each does.
// There is at least one row, widths are multiples of 8, and head sizes of 16.

#include <cuda_runtime_api.h>

#include "ops/ops.h"

namespace octavo::ops::cuda {

void fill_random(const TensorView& matrix, float deviation, std::uint64_t seed,
                 cudaStream_t stream);
void fill_placeholders(const TensorView& tokens, const Sample* previous, cudaStream_t stream);
void gather_rows(const TensorView& x, const TensorView& rows, const TensorView& out,
                 cudaStream_t stream);
void add_and_norm(const TensorView& residual, const TensorView& update, const TensorView& weight,
                  float epsilon, const TensorView& out, cudaStream_t stream);
void silu_and_multiply(const TensorView& gate_up, const TensorView& out, cudaStream_t stream);
void rope_and_append(const RopeAndAppend& args, cudaStream_t stream);
void sample(const TensorView& logits, const TensorView& scratch, const SampleRule* rules,
            Sample* samples, cudaStream_t stream);

}  // namespace octavo::ops::cuda
