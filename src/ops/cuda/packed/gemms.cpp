#include "ops/cuda/packed/gemms.h"

#include <algorithm>

#include "ops/cuda/costs.h"
#include "ops/cuda/matrix.h"

namespace octavo::ops::cuda::packed {
namespace {

/// On Hopper, this leaves room for the small kernels on either side of the GEMM.
constexpr int most_shared_bytes = 222 << 10;

/// How many rows of weights are widened at once: about 128 MiB of them.
std::int64_t slab_rows(const Weights& weights) {
  return std::min<std::int64_t>(weights.outputs,
                                round_up(ceil_div(1 << 26, weights.packed.layout.columns), 256));
}

std::int64_t gathered_rows(const Weights& weights, std::int64_t rows) {
  return weights.packed.inputs.entries != nullptr ? round_up(rows, 8) : 0;
}

}  // namespace

PackedGemms::PackedGemms(Device device, DType dtype, const Queue& queue, CublasLt& cublas,
                         bool is_invariant)
    : dtype_(dtype),
      queue_(queue),
      cublas_(cublas),
      multiprocessors_(device::cuda::attribute(cudaDevAttrMultiProcessorCount, device.index)),
      shared_bytes_(
          std::min(device::cuda::attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device.index),
                   most_shared_bytes)),
      is_hopper_(choose_generation(device) == Generation::hopper),
      is_invariant_(is_invariant) {}

ScratchNeed PackedGemms::need(const Weights& weights, std::int64_t rows, bool is_grouped) const {
  const std::int64_t temporary_rows =
      gathered_rows(weights, rows) + (widens(weights, rows, is_grouped) ? slab_rows(weights) : 0);
  const std::int64_t partials = is_grouped ? 0 : most_partials(weights, rows);
  return {.kept = ScratchNeed::of_tensor(DType::f32, row_multiple, partials / row_multiple).kept,
          .temporary =
              ScratchNeed::of_tensor(dtype_, temporary_rows, weights.packed.layout.columns).kept};
}

Result PackedGemms::multiply(const Gemm& gemm, const float* bias, const TensorView& out,
                             Scratch& scratch) const {
  const bool is_grouped = gemm.groups.list != nullptr;
  if (gemm.x.rows() == 0) return {out};
  if (widens(gemm.weights, gemm.x.rows(), is_grouped)) {
    widen_and_multiply(gemm, out, scratch);
    return {.elements = out, .bias = bias};
  }
  const bool may_split = out.dtype != DType::f32 && !is_grouped && gemm.weights.outputs % 8 == 0;
  const Job job = plan(gemm, may_split ? Result::max_splits : 1);
  const int splits = job.shares.splits.value();
  if (splits == 1) {
    run(job, {out, bias}, scratch);
    return {out};
  }
  const TensorView partials =
      scratch.tensor(DType::f32, row_multiple, splits * out.elements() / row_multiple);
  run(job, {partials, bias}, scratch);
  return {.elements = out, .partials = partials.as<float>(), .splits = splits};
}

bool PackedGemms::gates(const Gemm& gemm) const {
  const bool is_grouped = gemm.groups.list != nullptr;
  if (gemm.x.rows() == 0 || gemm.weights.outputs != 2 * gemm.weights.packed.layout.half)
    return false;
  return is_grouped || (!widens(gemm.weights, gemm.x.rows(), false) &&
                        plan(gemm, Result::max_splits).shares.splits.value() == 1);
}

void PackedGemms::gate(const Gemm& gemm, const Output& output, const Scratch& scratch) const {
  run(plan(gemm, 1), output, scratch);
}

bool PackedGemms::has_wgmma(const Weights& weights) const {
  return is_hopper_ && weights.packed.layout.suits_wgmma();
}

bool PackedGemms::widens(const Weights& weights, std::int64_t rows, bool is_grouped) const {
  return !is_grouped && !is_invariant_ && !has_wgmma(weights) && rows > h100.most_mma_tokens;
}

std::int64_t PackedGemms::most_partials(const Weights& weights, std::int64_t rows) const {
  // A split GEMM has at most one share for each multiprocessor.
  return std::min(Result::max_splits * rows * weights.outputs,
                  std::int64_t{multiprocessors_} * many_tokens.rows() * many_tokens.tokens);
}

Job PackedGemms::plan(const Gemm& gemm, int most_splits) const {
  const Layout& layout = gemm.weights.packed.layout;
  const auto with = [&](Tiling tiling) {
    const Shares::Cut cut{.rows = 2 * layout.half,
                          .tile_rows = tiling.rows(),
                          .steps = ceil_div(layout.columns, tiling.depth(layout.codec)),
                          .max_tokens = tiling.tokens};
    return Job{.gemm = gemm,
               .tiling = tiling,
               .shares = Shares::of(gemm, cut, multiprocessors_, is_invariant_ ? 1 : most_splits),
               .output = {},
               .shared_bytes = shared_bytes_,
               .least_tokens = is_invariant_ ? few_tokens.tokens : 0};
  };
  const Job few = with(few_tokens);
  const std::int64_t tokens = gemm.groups.list != nullptr ? few.shares.height : gemm.x.rows();
  if (tokens <= few_tokens.tokens) return few;
  const Job small = with(some_tokens);
  if (gemm.weights.outputs % 2 != 0) return small;
  const Job large =
      with(tokens > many_rows.tokens && has_wgmma(gemm.weights) ? many_tokens : many_rows);
  return large.shares.blocks >= h100.least_packed_filling * multiprocessors_ ? large : small;
}

Operand PackedGemms::gathered_input(const Gemm& gemm, const Scratch& scratch) const {
  if (gemm.weights.packed.inputs.entries == nullptr) return gemm.x;
  const TensorView x = scratch.temporary(dtype_, gemm.x.rows(), gemm.weights.packed.layout.columns);
  queue_.launch(x, gather_input, gemm, x);
  return {x};
}

void PackedGemms::run(Job job, const Output& output, const Scratch& scratch) const {
  job.gemm.x = gathered_input(job.gemm, scratch);
  job.output = output;
  const bool is_bf16 = dtype_ == DType::bf16;
  // Prefetching takes Hopper, and pays only where memory sets the pace.
  if (!is_hopper_ || job.tiling == many_tokens) job.gemm.next_weights = {};
  if (has_wgmma(job.gemm.weights) && job.tiling != few_tokens) {
    queue_.launch(job.gemm.x.elements,
                  is_bf16 ? multiply_by_wgmma<DType::bf16> : multiply_by_wgmma<DType::f16>, job);
  } else {
    queue_.launch(job.gemm.x.elements,
                  is_bf16 ? multiply_by_mma<DType::bf16> : multiply_by_mma<DType::f16>, job);
  }
}

void PackedGemms::widen_and_multiply(const Gemm& gemm, const TensorView& out,
                                     const Scratch& scratch) const {
  const Weights& weights = gemm.weights;
  const TensorView x = gathered_input(gemm, scratch).elements;
  const std::int64_t taken = gathered_rows(weights, x.shape[0]);
  const std::int64_t step = slab_rows(weights);
  for (std::int64_t first = 0; first < weights.outputs; first += step) {
    const std::int64_t rows = std::min(step, weights.outputs - first);
    const TensorView wide =
        scratch.temporary(dtype_, taken + rows, x.shape[1]).slice(0, taken, rows);
    queue_.launch(wide, widen_rows, weights.packed, static_cast<int>(first), wide);
    queue_.launch(wide, [&](cudaStream_t stream) {
      cublas_.multiply({x, wide, out.slice(1, first, rows)}, stream);
    });
  }
}

}  // namespace octavo::ops::cuda::packed
