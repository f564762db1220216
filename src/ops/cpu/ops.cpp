// The CPU ops: each shares its rows among threads, and leaves the arithmetic to a kernel.

#include "ops/ops.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/check.h"
#include "core/codec.h"
#include "device/cpu/aligned_buffer.h"
#include "device/cpu/cache_write.h"
#include "device/cpu/threads.h"
#include "ops/cpu/delta.h"
#include "ops/cpu/experts.h"
#include "ops/cpu/gemm.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/packed_matrix.h"
#include "ops/draft_updates.h"

namespace octavo::ops {
namespace cpu {
namespace {

class CpuOps final : public Ops {
 public:
  explicit CpuOps(device::Isa isa)
      : isa_(isa),
        threads_(device::thread_count()),
        rows_(device::kernels_for<RowKernels>(isa)),
        sampler_(device::kernels_for<SamplerKernels>(isa)),
        gemms_(isa, threads_),
        experts_(gemms_, rows_, threads_),
        delta_(isa, rows_, threads_) {}

  std::string name() const override { return concat("cpu ", name_of(isa_)); }
  DType activation_dtype() const override { return DType::f32; }

  void run_step(const std::function<void()>& step) override { device::with_team(threads_, step); }

  ScratchNeed linear_need(const Matrix& weights, std::int64_t rows) const override {
    return ScratchNeed::of_tensor(DType::f32, rows, weights.shape().columns) +
           ScratchNeed::of_tensor(DType::f32, rows, weights.shape().rows);
  }

  ScratchNeed experts_need(const Experts& experts, std::int64_t tokens) const override {
    return ExpertOps::need(experts, tokens);
  }

  ScratchNeed delta_need(const DeltaShape& shape, std::int64_t tokens) const override {
    return DeltaOps::need(shape, tokens);
  }

  void begin_step(const SeatedStep& step) override {
    for (int i = 0; i < step.header->chunks; ++i) ChunkStart(LoneThread{}, step, i).run();
    pad_step(LoneThread{}, step);
  }

  void end_step(const SeatedStep& step) override {
    for (int i = 0; i < step.header->chunks; ++i) end_chunk(LoneThread{}, step, i);
  }

  void list_next_tokens(const SeatedStep& step, std::int32_t* out) override {
    for (int i = 0; i < step.header->requests; ++i)
      ops::list_next_tokens(LoneThread{}, step, i, out);
  }

  void begin_pass(const DraftPass& pass) override {
    const StepHeader& header = *pass.step.header;
    for (int i = 0; i < header.requests; ++i) begin_proposal(pass, header.chunk(i));
    pad_pass(LoneThread{}, pass);
  }

  void end_pass(const DraftPass& pass) override {
    const StepHeader& header = *pass.step.header;
    for (int i = 0; i < header.requests; ++i) end_proposal(pass, header.chunk(i));
  }

  void embed(const Matrix& table, const TensorView& tokens, float factor,
             const TensorView& out) override {
    constexpr int element_cost = 8;  // a row is spread over its whole panel
    const std::int64_t width = out.shape[1];
    device::for_each_row(threads_, tokens.shape[0], element_cost * width, [&](std::int64_t row) {
      PackedMatrix::of(table).read_row(tokens.as<std::int32_t>()[row], row_of(out, row));
      rows_.scale(row_of(out, row), factor, row_of(out, row), width);
    });
  }

  void gather_rows(const TensorView& x, const TensorView& rows, const TensorView& out) override {
    device::for_each_row(threads_, rows.shape[0], x.shape[1], [&](std::int64_t row) {
      const std::int32_t source = std::max(rows.as<std::int32_t>()[row], 0);
      std::copy_n(row_of(x, source), x.shape[1], row_of(out, row));
    });
  }

  void gather_columns(const TensorView& x, const TensorView& columns,
                      const TensorView& out) override {
    device::for_each_row(threads_, out.shape[0], out.shape[1], [&](std::int64_t row) {
      const float* source = row_of(x, row);
      const auto* first = columns.as<std::int32_t>();
      std::transform(first, first + out.shape[1], row_of(out, row),
                     [&](std::int32_t column) { return column < 0 ? -INFINITY : source[column]; });
    });
  }

  void copy_rows(const TensorView& x, const TensorView& out) override {
    device::for_each_row(threads_, x.shape[0], x.shape[1], [&](std::int64_t row) {
      std::copy_n(row_of(x, row), x.shape[1], out.select(0, row).as<float>());
    });
  }

  Operand round(const TensorView& x, InputFormat /*format*/, Scratch& /*scratch*/) override {
    return {x};
  }

  TensorView settle(const Result& result) override { return result.elements; }

  void norm(const Norm& args, const Operand& out) override {
    const Norm rest = begin_norm(args);
    device::for_each_row(threads_, out.rows(), out.width(),
                         [&](std::int64_t row) { rows_.norm(rest, out.elements, row); });
  }

  void mean_squares(const Result& qkv, int q_width, int k_width, float factor,
                    const TensorView& out) override {
    device::for_each_row(threads_, out.shape[0], q_width + k_width, [&](std::int64_t row) {
      const float* q = row_of(qkv.elements, row);
      float* means = row_of(out, row);
      std::fill_n(means, mean_square_columns, 0);
      means[0] = factor * rows_.mean_square(q, q_width);
      means[1] = factor * rows_.mean_square(q + q_width, k_width);
    });
  }

  void rope_append(const RopeAppend& args) override {
    const TensorView& qkv = args.qkv.elements;
    if (qkv.shape[0] == 0) return;
    device::for_each_row(threads_, qkv.shape[0], qkv.shape[1], [&](std::int64_t token) {
      rows_.rotate(args, token);
      if (args.saturated && !args.is_query_only) count_saturated(args, token);
    });
    if (args.is_query_only) return;
    const TensorView heads = qkv.split_last(args.cache.k.shape[3]);
    const std::int64_t kv_heads = args.cache.k.shape[2];
    device::write_cache(args.cache, heads.slice(1, heads.shape[1] - 2 * kv_heads, kv_heads),
                        heads.slice(1, heads.shape[1] - kv_heads, kv_heads), args.slots);
  }

  void gate(const Gate& args) override {
    const std::int64_t width = args.out.shape[1];
    device::for_each_row(threads_, args.out.shape[0], width, [&](std::int64_t row) {
      rows_.gate(args.activation, args.gates.select(0, row).as<float>(),
                 args.values.select(0, row).as<float>(), row_of(args.out, row), width);
    });
  }

  void delta_rule(const DeltaRule& args, Scratch& scratch) override { delta_.run(args, scratch); }

  Result linear(const Operand& x, const Matrix& weights, const Epilogue& epilogue,
                Scratch& scratch) override {
    const std::int64_t width = weights.shape().rows;
    const TensorView out = scratch.plain(x.rows(), width);
    gemms_.run(x.elements, weights, out);
    if (epilogue.bias) {
      device::for_each_row(threads_, x.rows(), width, [&](std::int64_t row) {
        rows_.add(row_of(out, row), epilogue.bias.as<float>(), 1, width);
      });
    }
    return {out};
  }

  Operand gated_linear(const Operand& x, const Matrix& weights, const Epilogue& epilogue,
                       InputFormat /*out_format*/, Scratch& scratch) override {
    const TensorView sums = linear(x, weights, epilogue, scratch).elements;
    const TensorView out = scratch.plain(x.rows(), sums.shape[1] / 2);
    const std::int64_t width = out.shape[1];
    device::for_each_row(threads_, x.rows(), 2 * width, [&](std::int64_t row) {
      const float* gates = row_of(sums, row);
      rows_.gate(epilogue.activation, gates, gates + width, row_of(out, row), width);
    });
    return {out};
  }

  void project(const TensorView& x, const Matrix& weights, const LogitRule& rule,
               const TensorView& out, Scratch& /*scratch*/) override {
    gemms_.run(x, weights, out);
    if (rule.factor == 1 && rule.cap <= 0) return;
    device::for_each_row(threads_, out.shape[0], out.shape[1], [&](std::int64_t row) {
      float* logits = row_of(out, row);
      rows_.scale(logits, rule.factor, logits, out.shape[1]);
      if (rule.cap > 0) rows_.soft_cap(logits, rule.cap, out.shape[1]);
    });
  }

  Routing route(const Experts& experts, const RoutedTokens& tokens, Scratch& scratch) override {
    return experts_.route(experts, tokens, norm_for_routing(experts, tokens, scratch), scratch);
  }

  Operand grouped_gated_linear(const Experts& experts, const Routing& routing,
                               Activation activation, Scratch& scratch) override {
    return experts_.gated_linear(experts, routing, activation, scratch);
  }

  Result grouped_linear(const Operand& x, const Experts& experts, const Routing& routing,
                        const Result& shared, Scratch& scratch) override {
    return experts_.linear(x, experts, routing, shared, scratch);
  }

  void sample(const TensorView& logits, const TensorView& scratch, const SampleRule* rules,
              Sample* samples) override {
    const auto vocabulary = static_cast<int>(logits.shape[1]);
    const std::int64_t stride = vocabulary + device::cache_line_floats;
    auto* candidates = candidates_.reserve<float>(threads_ * stride);
    device::parallel_for(threads_, logits.shape[0], [&](std::int64_t row, int thread) {
      sampler_.sample({.logits = row_of(logits, row),
                       .edited = row_of(scratch, row),
                       .candidates = candidates + thread * stride,
                       .vocabulary = vocabulary},
                      rules[row], samples[row]);
    });
  }

 private:
  void count_saturated(const RopeAppend& args, std::int64_t token) const {
    if (args.slots.as<std::int64_t>()[token] < 0) return;
    const std::int64_t kv_heads = args.cache.k.shape[2];
    const std::int64_t head_dim = args.cache.k.shape[3];
    const float largest = largest_finite(args.cache.k.dtype);
    const float* head = row_of(args.qkv.elements, token + 1) - 2 * kv_heads * head_dim;
    auto* total = args.saturated.as<std::int64_t>();
    for (const Scale* scale : {&args.cache.k_scale, &args.cache.v_scale}) {
      int count = 0;
      for (int index = 0; index < kv_heads; ++index, head += head_dim) {
        count += rows_.count_above(head, head_dim, largest * device::scale_of(*scale, index));
      }
      if (count > 0) std::atomic_ref(*total).fetch_add(count, std::memory_order_relaxed);
      ++total;
    }
  }

  device::Isa isa_;
  int threads_;
  RowKernels rows_;
  SamplerKernels sampler_;
  GemmRunner gemms_;
  ExpertOps experts_;
  DeltaOps delta_;
  device::AlignedBuffer candidates_;  ///< the sampler's; holds nothing between calls
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Ops> make_cpu_ops(DType dtype) {
  cpu::require_model_dtype(dtype);
  return std::make_unique<cpu::CpuOps>(device::choose_isa());
}

}  // namespace octavo::ops
