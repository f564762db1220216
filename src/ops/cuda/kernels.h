#pragma once

// Launchers for the decoder's own kernels, on the current device. See `Ops` for what each does.
// There is at least one row, widths are multiples of 8, and head sizes of 16. With
// `is_invariant`, the number of rows decides nothing that changes a bit.

#include <cuda_runtime_api.h>

#include "ops/cuda/gate_rule.h"
#include "ops/cuda/gemm.h"
#include "ops/ops.h"

namespace octavo::ops::cuda {

void fill_random(const TensorView& matrix, float deviation, std::uint64_t seed,
                 cudaStream_t stream);
void begin_step(const SeatedStep& step, cudaStream_t stream);
void end_step(const SeatedStep& step, cudaStream_t stream);
void list_next_tokens(const SeatedStep& step, std::int32_t* out, cudaStream_t stream);
void begin_pass(const DraftPass& pass, cudaStream_t stream);
void end_pass(const DraftPass& pass, cudaStream_t stream);
void gather_columns(const TensorView& x, const TensorView& columns, const TensorView& out,
                    cudaStream_t stream);
void copy_rows(const TensorView& x, const TensorView& out, cudaStream_t stream);
void gather_rows(const TensorView& x, const TensorView& rows, float factor, const TensorView& out,
                 cudaStream_t stream);
/// It takes no `update_gains` or `residual_factor`.
void norm(const Norm& args, const Operand& out, bool is_invariant, cudaStream_t stream);
bool suits_sandwich_norm(const Norm& args);
/// A norm with `update_gains`, in one pass.
void sandwich_norm(const Norm& args, const Operand& out, cudaStream_t stream);
void mean_squares(const Result& qkv, int q_width, int k_width, float factor, const TensorView& out,
                  cudaStream_t stream);
void rope_append(const RopeAppend& args, cudaStream_t stream);
void gate(const Gate& args, cudaStream_t stream);
/// Each row of `gate_up` is its gate followed by its up.
void apply_gate(const Result& gate_up, const GateRule& gate, const Operand& out,
                cudaStream_t stream);
/// Adds to each of the groups' rows of `x` its expert's row of `biases`.
void add_expert_biases(const TensorView& x, const Groups& groups, const float* biases,
                       cudaStream_t stream);
/// Writes the values of a result without a mixture to its elements.
void settle_rows(const Result& result, cudaStream_t stream);
/// out = x, which is dense and 16-bit.
void round_rows(const TensorView& x, const Operand& out, cudaStream_t stream);
bool suits_norm_rows(const Operand& out);
/// The same through an RMS norm. Any `out.plain` has the type of x.
void norm_rows(const TensorView& x, const TensorView& gains, float epsilon, const Operand& out,
               cudaStream_t stream);
void apply_logit_rule(const TensorView& logits, const LogitRule& rule, cudaStream_t stream);
void sample(const TensorView& logits, const TensorView& scratch, const SampleRule* rules,
            Sample* samples, bool is_invariant, cudaStream_t stream);

}  // namespace octavo::ops::cuda
