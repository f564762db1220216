// The simple kernels that make one pass over rows.

#include "ops/cuda/activation.cuh"
#include "ops/cuda/expert_rows.cuh"
#include "ops/cuda/kernels.h"
#include "ops/cuda/row_grid.cuh"
#include "ops/cuda/row_io.cuh"

namespace octavo::ops::cuda {
namespace {

__global__ void fill_random_kernel(void* matrix, DType dtype, int width, float deviation,
                                   std::uint64_t seed) {
  if (grid_column() >= width) return;
  const std::int64_t index = grid_row() * width + grid_column();
  Octet octet;
#pragma unroll
  for (int i = 0; i < Octet::size; ++i) octet[i] = deviation * random_bell(seed, index + i);
  dtype == DType::e4m3 ? octet.store_e4m3(matrix, index) : octet.store(matrix, dtype, index);
}

__global__ void gather_rows_kernel(const uint4* x, DType dtype, const std::int32_t* rows, int width,
                                   float factor, uint4* out) {
  await_inputs();
  if (grid_column() >= width) return;
  const std::int64_t source = max(rows[grid_row()], 0);
  Octet octet = Octet::load(x, dtype, source * width + grid_column());
#pragma unroll
  for (float& value : octet.values) value *= factor;
  octet.store(out, dtype, grid_row() * width + grid_column());
}

/// A block for each row (x) and each `row_threads` columns (y).
__global__ void gather_columns_kernel(const float* x, int x_width, const std::int32_t* columns,
                                      int width, float* out) {
  const auto own = static_cast<int>(blockIdx.y * row_threads + threadIdx.x);
  await_inputs();
  if (own >= width) return;
  const int source = columns[own];
  out[grid_row() * width + own] = source < 0 ? -INFINITY : x[grid_row() * x_width + source];
}

__global__ void copy_rows_kernel(const uint4* x, int width, uint4* out, std::int64_t stride) {
  await_inputs();
  if (grid_column() >= width) return;
  out[(grid_row() * stride + grid_column()) / Octet::size] =
      x[(grid_row() * width + grid_column()) / Octet::size];
}

__global__ void add_expert_biases_kernel(void* x, DType dtype, int width, Groups groups,
                                         const float* biases) {
  await_inputs();
  const std::int64_t expert = expert_of_row(groups, static_cast<int>(grid_row()));
  if (grid_column() >= width || expert < 0) return;
  const std::int64_t index = grid_row() * width + grid_column();
  Octet octet = Octet::load(x, dtype, index);
  const Octet bias = Octet::load(biases, DType::f32, expert * width + grid_column());
#pragma unroll
  for (int i = 0; i < Octet::size; ++i) octet[i] += bias[i];
  octet.store(x, dtype, index);
}

__global__ void apply_logit_rule_kernel(float* logits, std::int64_t count, LogitRule rule) {
  const std::int64_t i = std::int64_t{blockIdx.x} * row_threads + threadIdx.x;
  if (i >= count) return;
  const float logit = rule.factor * logits[i];
  logits[i] = rule.cap > 0 ? rule.cap * tanhf(logit / rule.cap) : logit;
}

template <int Held>
__global__ void __launch_bounds__(max_row_threads, 1)
    settle_rows_kernel(const __grid_constant__ Result x, const __grid_constant__ Operand out) {
  const RowShare<Held> share(out.elements);
  await_inputs();
  write_row<Rounding::none>(share, out, read_row(share, RowReader(x)));
}

template <Rounding Kind, int Held, bool HasBias>
__global__ void __launch_bounds__(max_row_threads, 1)
    apply_gate_kernel(const __grid_constant__ Result gate_up, const GateRule rule,
                      const __grid_constant__ Operand out) {
  const RowShare<Held> share(out.elements);
  prefetch_vector(gate_up.column_scales, gate_up.elements.shape[1]);
  await_inputs();
  const auto gates = read_row<HasBias>(share, RowReader(gate_up));
  const auto ups = read_row<HasBias>(share, RowReader(gate_up, static_cast<int>(out.width())));
  write_row<Kind>(share, out, [&](Slot slot) {
    const Octet gate = gates(slot);
    Octet up = ups(slot);
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) up[i] = apply(rule, gate[i], up[i]);
    return up;
  });
}

/// `activation` only counts unless `is_sigmoid`.
__global__ void gate_kernel(const __grid_constant__ TensorView gates,
                            const __grid_constant__ TensorView values, bool is_sigmoid,
                            Activation activation, const __grid_constant__ TensorView out) {
  const auto own = [](const TensorView& in) { return grid_row() * in.strides[0] + grid_column(); };
  await_inputs();
  if (grid_column() >= out.shape[1]) return;
  const Octet gate = Octet::load(gates.data, out.dtype, own(gates));
  Octet x = Octet::load(values.data, out.dtype, own(values));
#pragma unroll
  for (int i = 0; i < Octet::size; ++i)
    x[i] *= is_sigmoid ? sigmoid(gate[i]) : activate(activation, gate[i]);
  x.store(out.data, out.dtype, own(out));
}

int width_of(const TensorView& matrix) { return static_cast<int>(matrix.shape[1]); }

}  // namespace

void fill_random(const TensorView& matrix, float deviation, std::uint64_t seed,
                 cudaStream_t stream) {
  fill_random_kernel<<<grid_over(matrix).grid, row_threads, 0, stream>>>(
      matrix.data, matrix.dtype, width_of(matrix), deviation, seed);
}

void gather_rows(const TensorView& x, const TensorView& rows, float factor, const TensorView& out,
                 cudaStream_t stream) {
  launch_early(gather_rows_kernel, grid_over(out), stream, x.as<uint4>(), x.dtype,
               rows.as<std::int32_t>(), width_of(out), factor, out.as<uint4>());
}

void gather_columns(const TensorView& x, const TensorView& columns, const TensorView& out,
                    cudaStream_t stream) {
  const dim3 grid(out.shape[0], ceil_div(out.shape[1], row_threads));
  launch_early(gather_columns_kernel, {grid, row_threads}, stream, x.as<float>(), width_of(x),
               columns.as<std::int32_t>(), width_of(out), out.as<float>());
}

void copy_rows(const TensorView& x, const TensorView& out, cudaStream_t stream) {
  launch_early(copy_rows_kernel, grid_over(x), stream, x.as<uint4>(), width_of(x), out.as<uint4>(),
               out.strides[0]);
}

void add_expert_biases(const TensorView& x, const Groups& groups, const float* biases,
                       cudaStream_t stream) {
  launch_early(add_expert_biases_kernel, grid_over(x), stream, x.data, x.dtype, width_of(x), groups,
               biases);
}

void apply_logit_rule(const TensorView& logits, const LogitRule& rule, cudaStream_t stream) {
  const auto blocks = static_cast<unsigned>(ceil_div(logits.elements(), row_threads));
  apply_logit_rule_kernel<<<blocks, row_threads, 0, stream>>>(logits.as<float>(), logits.elements(),
                                                              rule);
}

void settle_rows(const Result& result, cudaStream_t stream) {
  const Operand out{result.elements};
  launch_rows(out, [&](auto, auto held, const Launch& launch) {
    launch_early(settle_rows_kernel<held.value>, launch, stream, result, out);
  });
}

void gate(const Gate& args, cudaStream_t stream) {
  launch_early(gate_kernel, grid_over(args.out), stream, args.gates, args.values, !args.activation,
               args.activation.value_or(Activation::silu), args.out);
}

void apply_gate(const Result& gate_up, const GateRule& gate, const Operand& out,
                cudaStream_t stream) {
  launch_rows(out, [&](auto kind, auto held, const Launch& launch) {
    launch_early(gate_up.bias != nullptr ? apply_gate_kernel<kind.value, held.value, true>
                                         : apply_gate_kernel<kind.value, held.value, false>,
                 launch, stream, gate_up, gate, out);
  });
}

}  // namespace octavo::ops::cuda
