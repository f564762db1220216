#include "ops/ops.h"

#include <utility>

#include "device/tensor.h"
#include "ops/cuda/delta/rule.h"
#include "ops/cuda/gemms.h"
#include "ops/cuda/kernels.h"
#include "ops/cuda/lone_experts.h"
#include "ops/cuda/matrix.h"
#include "ops/cuda/route.h"

namespace octavo::ops {
namespace cuda {
namespace {

/// The int32 words of a `RowGroup`.
constexpr int group_words = sizeof(RowGroup) / 4;

Gemm gemm_of(const Operand& x, const Matrix& weights, const Epilogue& epilogue = {}) {
  return {.x = x,
          .weights = weights_of(weights),
          .next_weights =
              epilogue.next != nullptr ? weights_of(*epilogue.next).elements : TensorView{}};
}

Gemm grouped_gemm_of(const Operand& x, const Matrix& weights, const Routing& routing) {
  return {
      .x = x,
      .weights = weights_of(weights),
      .groups = {routing.groups, routing.group_count, routing.max_groups, routing.max_group_rows}};
}

Grouping grouping_of(const Experts& experts, std::int64_t tokens) {
  const std::int64_t count = experts.router.shape().rows;
  require(tokens <= max_routed_tokens, "ops: with experts, a step can have ", max_routed_tokens,
          " tokens, not ", tokens, "; lower max_num_batched_tokens");
  return Grouping::of(tokens, experts.rule.top_k, static_cast<int>(count));
}

Result mixture_of(const TensorView& outputs, const Experts& experts, const Routing& routing,
                  const Result& shared, Scratch& scratch) {
  Result sum = shared;
  if (!shared)
    sum = {.elements = scratch.plain(routing.tokens, outputs.shape[1]), .is_blank = true};
  sum.mixture = {.outputs = outputs.data,
                 .rows = routing.rows,
                 .weights = routing.weights,
                 .top_k = routing.top_k,
                 .shared_gate = experts.shared_gate.as<float>(),
                 .tokens = routing.unsorted};
  return sum;
}

class CudaOps final : public Ops {
 public:
  CudaOps(std::shared_ptr<const device::Driver> driver, DType dtype, Stream stream,
          bool batch_invariant)
      : driver_(std::move(driver)),
        dtype_(dtype),
        is_invariant_(batch_invariant),
        queue_(driver_->device(), stream),
        gemms_(*driver_, dtype, queue_, batch_invariant),
        delta_(*driver_, stream) {}

  std::string name() const override { return "cuda cuBLASLt"; }
  DType activation_dtype() const override { return dtype_; }
  bool needs_packed_weights() const override { return is_invariant_ && !is_hopper_; }

  ScratchNeed linear_need(const Matrix& weights, std::int64_t rows) const override {
    return gemm_need(weights, rows, false);
  }

  ScratchNeed experts_need(const Experts& experts, std::int64_t tokens) const override {
    const std::int64_t count = experts.router.shape().rows;
    const std::int64_t rows = grouping_of(experts, tokens).rows;
    // Fewer tokens can make more groups, but no group of an expert's but its last has under 16
    // rows.
    const std::int64_t groups = count + rows / 16;
    const auto words = [](std::int64_t height, std::int64_t width) {
      return ScratchNeed::of_tensor(DType::i32, height, width);
    };
    const auto plain = ScratchNeed::of_tensor(dtype_, tokens, experts.down.shape().rows);
    return words(tokens, count) + words(1, count) + words(tokens, experts.rule.top_k) +
           words(tokens, experts.rule.top_k) + words(groups, group_words) + words(1, 1) +
           words(experts.rule.top_k + 1, experts.gate_up.shape().rows) +
           gemm_need(experts.gate_up, rows, true) + gemm_need(experts.down, rows, true) + plain +
           (experts.router_gains ? plain : ScratchNeed{});
  }

  ScratchNeed delta_need(const DeltaShape& shape, std::int64_t tokens) const override {
    return delta::Rule::need(shape, tokens);
  }

  void begin_step(const SeatedStep& step) override { queue_.call(cuda::begin_step, step); }
  void end_step(const SeatedStep& step) override { queue_.call(cuda::end_step, step); }
  void begin_pass(const DraftPass& pass) override { queue_.call(cuda::begin_pass, pass); }
  void end_pass(const DraftPass& pass) override { queue_.call(cuda::end_pass, pass); }

  void list_next_tokens(const SeatedStep& step, std::int32_t* out) override {
    queue_.call(cuda::list_next_tokens, step, out);
  }

  void embed(const Matrix& table, const TensorView& tokens, float factor,
             const TensorView& out) override {
    queue_.launch(out, cuda::gather_rows, weights_of(table).elements, tokens, factor, out);
  }

  void gather_rows(const TensorView& x, const TensorView& rows, const TensorView& out) override {
    queue_.launch(out, cuda::gather_rows, x, rows, 1.0F, out);
  }

  void gather_columns(const TensorView& x, const TensorView& columns,
                      const TensorView& out) override {
    queue_.launch(out, cuda::gather_columns, x, columns, out);
  }

  void copy_rows(const TensorView& x, const TensorView& out) override {
    queue_.launch(out, cuda::copy_rows, x, out);
  }

  Operand round(const TensorView& x, InputFormat format, Scratch& scratch) override {
    if (format.rounding == Rounding::none) return {x};
    Operand out = scratch.operand(format, x.shape[0], x.shape[1]);
    if (out.plain) out.plain = x;
    queue_.launch(x, round_rows, x, out);
    return out;
  }

  TensorView settle(const Result& result) override {
    if (result.mixture.outputs != nullptr) {
      norm({.update = result}, {result.elements});
    } else if (!result.is_settled()) {
      queue_.launch(result.elements, settle_rows, result);
    }
    return result.elements;
  }

  void norm(const Norm& args, const Operand& out) override {
    if (suits_sandwich_norm(args)) return queue_.launch(out.elements, sandwich_norm, args, out);
    queue_.launch(out.elements, cuda::norm, begin_norm(args), out, is_invariant_);
  }

  void mean_squares(const Result& qkv, int q_width, int k_width, float factor,
                    const TensorView& out) override {
    queue_.launch(out, cuda::mean_squares, qkv, q_width, k_width, factor, out);
  }

  void rope_append(const RopeAppend& args) override {
    queue_.launch(args.qkv.elements, cuda::rope_append, args);
  }

  void gate(const Gate& args) override { queue_.launch(args.out, cuda::gate, args); }

  void delta_rule(const DeltaRule& args, Scratch& scratch) override {
    DeltaRule own = args;
    own.is_sequential |= is_invariant_;
    delta_.run(own, scratch);
  }

  Result linear(const Operand& x, const Matrix& weights, const Epilogue& epilogue,
                Scratch& scratch) override {
    return gemms_.linear(gemm_of(x, weights, epilogue), epilogue, scratch);
  }

  Result round_and_linear(const TensorView& x, const Matrix& weights, const Epilogue& epilogue,
                          Scratch& scratch) override {
    if (weights.input().rounding == Rounding::none) return linear({x}, weights, epilogue, scratch);
    Gemm gemm =
        gemm_of(scratch.operand(weights.input(), x.shape[0], x.shape[1]), weights, epilogue);
    if (gemms_.rounds(gemm)) {
      gemm.unrounded = x;
    } else {
      queue_.launch(x, round_rows, x, gemm.x);
    }
    return gemms_.linear(gemm, epilogue, scratch);
  }

  Operand gated_linear(const Operand& x, const Matrix& weights, const Epilogue& epilogue,
                       InputFormat out_format, Scratch& scratch) override {
    const Operand out = scratch.operand(out_format, x.rows(), weights.shape().rows / 2);
    // The streamed GEMM would prefetch only while it waits, and its input comes quickly here.
    const bool prefetches = weights_of(weights).method == Method::packed;
    gemms_.gated_linear(gemm_of(x, weights, prefetches ? epilogue : Epilogue{}), epilogue, {}, out,
                        scratch);
    return out;
  }

  void project(const TensorView& x, const Matrix& weights, const LogitRule& rule,
               const TensorView& out, Scratch& scratch) override {
    gemms_.multiply(gemm_of({x}, weights), out, scratch);
    if (rule.factor != 1 || rule.cap > 0) queue_.launch(out, apply_logit_rule, out, rule);
  }

  Routing route(const Experts& experts, const RoutedTokens& tokens, Scratch& scratch) override {
    const TensorView& x = tokens.x;
    const std::int64_t count = experts.router.shape().rows;
    const int top_k = experts.rule.top_k;
    const TensorView logits = scratch.tensor(DType::f32, x.shape[0], count);
    const Grouping grouping = grouping_of(experts, x.shape[0]);
    const auto words = [&](std::int64_t height, std::int64_t width) {
      return scratch.tensor(DType::i32, height, width);
    };
    const bool is_fused =
        is_hopper_ && !is_invariant_ && norms_and_routes(tokens, static_cast<int>(count));
    const Route args{.rule = experts.rule,
                     .experts = static_cast<int>(count),
                     .grouping = grouping,
                     .tokens = tokens,
                     .logits = logits.as<float>(),
                     .logit_bias = experts.router_bias.as<float>(),
                     .choice_bias = experts.choice_bias.as<float>(),
                     .expert_factors = experts.expert_factors.as<float>(),
                     .router_gains = experts.router_gains.as<float>(),
                     .totals = words(1, count).as<int>(),
                     .sorted = scratch.operand(experts.gate_up.input(), grouping.rows, x.shape[1]),
                     .rows = words(x.shape[0], top_k).as<std::int32_t>(),
                     .weights = words(x.shape[0], top_k).as<float>(),
                     .groups = words(grouping.max_groups, group_words).as<RowGroup>(),
                     .group_count = words(1, 1).as<std::int32_t>(),
                     .handover = is_fused ? handover_for(experts, tokens, scratch) : Handover{}};
    if (is_fused) {
      queue_.launch(x, args.handover.size > 0 ? forecast_and_route : norm_and_route, args,
                    weights_of(experts.router).elements);
    } else {
      find_logits(args, norm_for_routing(experts, tokens, scratch), experts.router, logits,
                  scratch);
      queue_.launch(x, cuda::route, args);
    }
    return {.sorted = args.sorted,
            .tokens = x.shape[0],
            .top_k = top_k,
            .rows = args.rows,
            .weights = args.weights,
            .groups = args.groups,
            .group_count = args.group_count,
            .max_groups = grouping.max_groups,
            .max_group_rows = grouping.height,
            .handover = args.handover,
            .unsorted = x.data};
  }

  Operand grouped_gated_linear(const Experts& experts, const Routing& routing,
                               Activation activation, Scratch& scratch) override {
    Gemm gemm = grouped_gemm_of(routing.sorted, experts.gate_up, routing);
    gemm.groups.are_new = true;
    const Operand out =
        scratch.operand(experts.down.input(), gemm.x.rows(), experts.down.shape().columns);
    gemms_.gated_linear(gemm, {.bias = experts.gate_up_bias, .activation = activation},
                        experts.clamp, out, scratch);
    return out;
  }

  Result grouped_linear(const Operand& x, const Experts& experts, const Routing& routing,
                        const Result& shared, Scratch& scratch) override {
    const Result outputs = gemms_.linear(grouped_gemm_of(x, experts.down, routing),
                                         {.bias = experts.down_bias}, scratch);
    return mixture_of(outputs.elements, experts, routing, shared, scratch);
  }

  Result run_experts(const Experts& experts, const Routing& routing, Activation activation,
                     const Result& shared, Scratch& scratch) override {
    if (routing.handover.sums == nullptr)
      return Ops::run_experts(experts, routing, activation, shared, scratch);
    const bool has_shared = routing.handover.has_shared;
    const Weights& down = weights_of(experts.down);
    const Teams teams = Teams::of(down, routing.top_k + has_shared, multiprocessors_);
    const TensorView out = scratch.plain(teams.count * row_multiple, down.outputs);
    LoneExperts args{.teams = teams,
                     .routing = routing,
                     .routed = {weights_of(experts.gate_up), down},
                     .shared = {},
                     .activation = activation,
                     .out = out};
    if (has_shared)
      args.shared = {weights_of(*experts.shared_gate_up), weights_of(*experts.shared_down)};
    queue_.launch(out, run_lone_experts, args);
    const Result own = has_shared ? Result{out.slice(0, routing.top_k * row_multiple, 1)} : shared;
    Result sum = mixture_of(out, experts, routing, own, scratch);
    sum.mixture.is_shared_new = has_shared;
    return sum;
  }

  void sample(const TensorView& logits, const TensorView& scratch, const SampleRule* rules,
              Sample* samples) override {
    queue_.launch(logits, cuda::sample, logits, scratch, rules, samples, is_invariant_);
  }

 private:
  /// Absent unless `run_lone_experts` takes the tokens.
  Handover handover_for(const Experts& experts, const RoutedTokens& tokens,
                        Scratch& scratch) const {
    const int top_k = experts.rule.top_k;
    const Weights& gate_up = weights_of(experts.gate_up);
    const Result& update = tokens.norm.update;
    if (tokens.x.shape[0] != 1 || update.column_scales != nullptr || update.bias != nullptr ||
        experts.router_gains || experts.router_bias || experts.gate_up_bias || experts.down_bias ||
        experts.clamp || !Teams::suit(gate_up, weights_of(experts.down), top_k, multiprocessors_))
      return {};
    const bool has_shared = has_team_for_shared(experts);
    const int teams = top_k + has_shared;
    return {.forecast = forecast_.as<std::int32_t>(),
            .sums = scratch.tensor(DType::i32, teams, gate_up.outputs).as<std::uint32_t>(),
            .size = teams * gate_up.outputs,
            .has_shared = has_shared};
  }

  bool has_team_for_shared(const Experts& experts) const {
    return experts.shared_gate_up != nullptr &&
           experts.shared_gate_up->shape().rows == experts.gate_up.shape().rows &&
           Teams::suit(weights_of(*experts.shared_gate_up), weights_of(*experts.shared_down),
                       experts.rule.top_k + 1, multiprocessors_);
  }

  /// It also clears `Route::totals`.
  void find_logits(const Route& args, const TensorView& x, const Matrix& router,
                   const TensorView& logits, Scratch& scratch) {
    if (x.shape[0] <= h100.most_router_tokens || args.logit_bias != nullptr || is_invariant_) {
      queue_.launch(x, find_router_logits, args, x, weights_of(router).elements, logits);
      return;
    }
    project(x, router, {}, logits, scratch);
    queue_.launch(x, [&](cudaStream_t stream) {
      cudaMemsetAsync(args.totals, 0, logits.shape[1] * sizeof(int), stream);
    });
  }

  ScratchNeed gemm_need(const Matrix& weights, std::int64_t rows, bool is_grouped) const {
    return ScratchNeed::of_operand(weights.input(), dtype_, rows, weights.shape().columns) +
           gemms_.need(weights_of(weights), rows, is_grouped);
  }

  std::shared_ptr<const device::Driver> driver_;
  DType dtype_;
  bool is_invariant_;
  Queue queue_;
  Gemms gemms_;
  delta::Rule delta_;
  device::Tensor forecast_{*driver_, DType::i32, {max_top_k}};
  int multiprocessors_ =
      device::cuda::attribute(cudaDevAttrMultiProcessorCount, driver_->device().index);
  bool is_hopper_ = choose_generation(driver_->device()) == Generation::hopper;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Ops> make_cuda_ops(int index, DType dtype, Stream stream, bool batch_invariant) {
  require(dtype == DType::bf16 || dtype == DType::f16,
          "ops: weights must be bfloat16 or float16, not ", dtype);
  auto driver = device::open_cuda(index);
  const device::cuda::DeviceScope scope(index);
  return std::make_unique<cuda::CudaOps>(std::move(driver), dtype, stream, batch_invariant);
}

}  // namespace octavo::ops
