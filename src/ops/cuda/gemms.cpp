#include "ops/cuda/gemms.h"

#include "ops/cuda/kernels.h"
#include "ops/cuda/matrix.h"

namespace octavo::ops::cuda {

Gemms::Gemms(const device::Driver& driver, DType dtype, const Queue& queue, bool is_invariant)
    : dtype_(dtype),
      queue_(queue),
      cublas_(driver),
      packed_(driver.device(), dtype, queue, cublas_, is_invariant) {
  if (choose_generation(driver.device()) != Generation::hopper) return;
  hopper_ = is_invariant ? HopperGemms::make_invariant(driver.device(), queue)
                         : HopperGemms::make(driver.device(), queue, cublas_.scales_blocks());
}

ScratchNeed Gemms::need(const Weights& weights, std::int64_t rows, bool is_grouped) const {
  const ScratchNeed need = ScratchNeed::of_tensor(dtype_, rows, weights.outputs);
  if (weights.method == Method::packed) return need + packed_.need(weights, rows, is_grouped);
  return hopper_ && !is_grouped ? need + hopper_->need() : need;
}

Result Gemms::multiply(const Gemm& gemm, const TensorView& out, Scratch& scratch) {
  if (gemm.weights.method == Method::packed) return packed_.multiply(gemm, nullptr, out, scratch);
  if (may_use_hopper(gemm)) {
    if (const auto result = hopper_->multiply(gemm, out, scratch)) return *result;
  }
  const Weights& weights = gemm.weights;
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
  const TensorView out = scratch.plain(gemm.x.rows(), gemm.weights.outputs);
  const float* bias = epilogue.bias.as<float>();
  if (gemm.weights.method == Method::packed) return packed_.multiply(gemm, bias, out, scratch);
  Result result = multiply(gemm, out, scratch);
  if (gemm.groups.list == nullptr) {
    result.bias = bias;
  } else if (bias != nullptr) {
    queue_.launch(out, add_expert_biases, out, gemm.groups, bias);
  }
  return result;
}

void Gemms::gated_linear(const Gemm& gemm, const Epilogue& epilogue,
                         const std::optional<ClampedSwiglu>& clamp, const Operand& out,
                         Scratch& scratch) {
  const GateRule gate = GateRule::of(epilogue.activation, clamp);
  if (gemm.weights.method == Method::packed && out.format.rounding == Rounding::none &&
      packed_.gates(gemm)) {
    packed_.gate(gemm, {out.elements, epilogue.bias.as<float>(), gate}, scratch);
  } else if (epilogue.bias || clamp || !may_use_hopper(gemm) ||
             !hopper_->gates(gemm, out.format.rounding)) {
    const Result gate_up = linear(gemm, {.bias = epilogue.bias}, scratch);
    queue_.launch(out.elements, apply_gate, gate_up, gate, out);
  } else if (hopper_->gates_into(out.format.rounding)) {
    hopper_->gate(gemm, epilogue.activation, out);
  } else {
    // Until a row's scale is known, its values need more range than FP16 has.
    const TensorView plain = scratch.tensor(DType::bf16, out.rows(), out.width());
    hopper_->gate(gemm, epilogue.activation, {plain});
    queue_.launch(plain, round_rows, plain, out);
  }
}

void Gemms::multiply_in_library(const LibraryGemm& gemm) {
  queue_.launch(gemm.out, [&](cudaStream_t stream) { cublas_.multiply(gemm, stream); });
}

bool Gemms::may_use_hopper(const Gemm& gemm) const {
  return hopper_ && gemm.weights.method != Method::packed && gemm.x.rows() > 0;
}

}  // namespace octavo::ops::cuda
