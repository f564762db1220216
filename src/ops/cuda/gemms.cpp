#include "ops/cuda/gemms.h"

#include <algorithm>

#include "ops/cuda/kernels.h"
#include "ops/cuda/matrix.h"

namespace octavo::ops::cuda {
namespace {

/// How many rows of e4m3 weights are widened at once: about 128 MiB of them.
std::int64_t slab_rows(const TensorView& weights) {
  return std::min(weights.shape[0], round_up(ceil_div(1 << 26, weights.shape[1]), 256));
}

}  // namespace

Gemms::Gemms(const device::Driver& driver, DType dtype, const Queue& queue)
    : dtype_(dtype), queue_(queue), cublas_(driver) {
  if (choose_generation(driver.device()) == Generation::hopper)
    hopper_ = HopperGemms::make(driver.device(), queue, cublas_.scales_blocks());
}

ScratchNeed Gemms::need(const Weights& weights, std::int64_t rows, bool is_grouped) const {
  ScratchNeed need = ScratchNeed::of_tensor(dtype_, rows, weights.outputs);
  if (is_grouped) return need;
  if (weights.method != Method::widened) return hopper_ ? need + hopper_->need() : need;
  if (rows > max_mma_tokens) {
    need.temporary =
        ScratchNeed::of_tensor(dtype_, slab_rows(weights.elements), weights.elements.shape[1]).kept;
  }
  return need;
}

Result Gemms::multiply(const Gemm& gemm, const TensorView& out, Scratch& scratch) {
  if (may_use_hopper(gemm)) {
    if (const auto result = hopper_->multiply(gemm, out, scratch)) return *result;
  }
  const Weights& weights = gemm.weights;
  const bool is_widened = weights.method == Method::widened;
  if (gemm.groups.list != nullptr || (is_widened && gemm.x.rows() <= max_mma_tokens)) {
    queue_.launch(out, multiply_by_mma, gemm, out);
    return {out};
  }
  if (is_widened) {
    widen_and_multiply(gemm, out, scratch);
    return {out};
  }
  LibraryGemm whole{gemm.x.elements, weights.elements, out, weights.factor};
  if (weights.method == Method::block_scaled) {
    whole.x.shape[0] = whole.out.shape[0] = gemm.x.scale_stride();
    whole.block_scales = weights.scales;
    whole.group_scales = gemm.x.scales;
    multiply_in_library(whole);
    return {out};
  }
  multiply_in_library(whole);
  return {.elements = out, .row_scales = gemm.x.scales, .column_scales = weights.scales};
}

Result Gemms::linear(const Gemm& gemm, const Epilogue& epilogue, Scratch& scratch) {
  const bool may_add = epilogue.residual && !epilogue.bias && may_use_hopper(gemm);
  if (may_add && hopper_->add(gemm, epilogue.residual)) return {};
  Result result = multiply(gemm, scratch.plain(gemm.x.rows(), gemm.weights.outputs), scratch);
  result.bias = epilogue.bias.as<float>();
  return result;
}

void Gemms::gated_linear(const Gemm& gemm, const Epilogue& epilogue, const Operand& out,
                         Scratch& scratch) {
  if (epilogue.bias || !may_use_hopper(gemm) || !hopper_->gates(gemm, out.format.rounding)) {
    const Result gate_up = linear(gemm, {.bias = epilogue.bias}, scratch);
    queue_.launch(out.elements, apply_gate, gate_up, epilogue.activation, out);
  } else if (out.format.rounding != Rounding::per_row) {
    hopper_->gate(gemm, epilogue.activation, out);
  } else {
    // Until a row's scale is known, its values need more range than FP16 has.
    const TensorView plain = scratch.tensor(DType::bf16, out.rows(), out.width());
    hopper_->gate(gemm, epilogue.activation, {plain});
    queue_.launch(plain, convert_rows, Result{plain}, out);
  }
}

void Gemms::multiply_in_library(const LibraryGemm& gemm) {
  queue_.launch(gemm.out, [&](cudaStream_t stream) { cublas_.multiply(gemm, stream); });
}

/// Many tokens repay a pass that widens the weights, a slab at a time, for cuBLASLt.
void Gemms::widen_and_multiply(const Gemm& gemm, const TensorView& out, const Scratch& scratch) {
  const Weights& weights = gemm.weights;
  const std::int64_t step = slab_rows(weights.elements);
  for (std::int64_t first = 0; first < weights.outputs; first += step) {
    const std::int64_t rows = std::min(step, weights.outputs - first);
    const TensorView wide = scratch.temporary(dtype_, rows, gemm.x.width());
    queue_.launch(wide, widen_weights, weights.elements.slice(0, first, rows),
                  weights.scales + first, weights.scale_stride, wide);
    multiply_in_library({gemm.x.elements, wide, out.slice(1, first, rows)});
  }
}

bool Gemms::may_use_hopper(const Gemm& gemm) const {
  return hopper_ && gemm.weights.method != Method::widened && gemm.x.rows() > 0;
}

}  // namespace octavo::ops::cuda
