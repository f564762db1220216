// The CPU ops: each shares its rows among threads, and leaves the arithmetic to a kernel.

#include "ops/ops.h"

#include <algorithm>
#include <vector>

#include "attention/backend.h"
#include "core/check.h"
#include "core/codec.h"
#include "core/random.h"
#include "device/cpu/aligned_buffer.h"
#include "device/cpu/threads.h"
#include "ops/cpu/kernels.h"

namespace octavo::ops {
namespace cpu {
namespace {

float* row_of(const TensorView& tensor, std::int64_t row) {
  return tensor.as<float>() + row * tensor.shape[1];
}

const PackedMatrix& packed(const Matrix& matrix) {
  return static_cast<const PackedMatrix&>(matrix);
}

LinearKernel linear_kernel_for(device::Isa isa, DType dtype) {
  const auto kernels = device::kernels_for<LinearKernels>(isa);
  return dtype == DType::bf16 ? kernels.bf16 : kernels.f16;
}

class CpuOps final : public Ops {
 public:
  CpuOps(DType dtype, device::Isa isa)
      : dtype_(dtype),
        isa_(isa),
        threads_(device::thread_count()),
        linear_(linear_kernel_for(isa_, dtype)),
        rows_(device::kernels_for<RowKernels>(isa_)),
        sampler_(device::kernels_for<SamplerKernels>(isa_)) {}

  std::string name() const override { return concat("cpu ", name_of(isa_)); }
  DType activation_dtype() const override { return DType::f32; }

  void run_step(const std::function<void()>& step) override { device::with_team(threads_, step); }

  std::unique_ptr<Matrix> load_matrix(std::span<const TensorView> parts) override {
    std::int64_t rows = 0;
    for (const TensorView& part : parts) rows += part.shape[0];
    const std::int64_t columns = parts.front().shape[1];
    const auto read = [&](std::int64_t row, void* target) {
      const TensorView* part = parts.data();
      for (; row >= part->shape[0]; ++part) row -= part->shape[0];
      convert(part->as<std::byte>() + row * part->strides[0] * size_of(part->dtype), part->dtype,
              target, dtype_, columns);
    };
    return std::make_unique<PackedMatrix>(arena_, dtype_, rows, columns, read, threads_);
  }

  std::unique_ptr<Matrix> random_matrix(std::int64_t rows, std::int64_t columns, float deviation,
                                        std::uint64_t seed) override {
    const auto draw = [&](std::int64_t row, void* target) {
      visit_float(dtype_, [&]<class T>(T) {
        for (std::int64_t column = 0; column < columns; ++column) {
          static_cast<T*>(target)[column] =
              narrow_to<T>(deviation * random_bell(seed, row * columns + column));
        }
      });
    };
    return std::make_unique<PackedMatrix>(arena_, dtype_, rows, columns, draw, threads_);
  }

  void fill_placeholders(const TensorView& tokens, const Sample* previous) override {
    for (std::int32_t& token : std::span(tokens.as<std::int32_t>(), tokens.shape[0])) {
      token = resolve_placeholder(token, previous);
    }
  }

  void embed(const Matrix& table, const TensorView& tokens, const TensorView& out) override {
    constexpr int element_cost = 8;  // a row is spread over its whole panel
    device::for_each_row(threads_, tokens.shape[0], element_cost * out.shape[1],
                         [&](std::int64_t row) {
                           packed(table).read_row(tokens.as<std::int32_t>()[row], row_of(out, row));
                         });
  }

  void linear(const TensorView& x, const Matrix& matrix, const TensorView& out) override {
    const PackedMatrix& weights = packed(matrix);
    const std::int64_t rows = x.shape[0];
    if (rows == 0) return;
    const std::int64_t packed_bytes = rows * weights.depth() * linear_.packed_bytes;
    const Product product = {.x = x.as<float>(),
                             .rows = rows,
                             .tiles = ceil_div(rows, linear_.max_tile_rows),
                             .packed = workspace_.reserve<std::byte>(packed_bytes),
                             .weights = weights,
                             .out = out.as<float>()};
    device::for_each_row(threads_, product.tiles, linear_.max_tile_rows * weights.depth(),
                         [&](std::int64_t tile) { linear_.pack(product, tile); });
    multiply(product, packed_bytes);
  }

  void add_and_norm(const TensorView& residual, const TensorView& update, const TensorView& weight,
                    float epsilon, const TensorView& out) override {
    const std::int64_t width = residual.shape[1];
    device::for_each_row(threads_, residual.shape[0], width, [&](std::int64_t row) {
      rows_.add_and_norm(row_of(residual, row), update ? row_of(update, row) : nullptr,
                         weight.as<float>(), epsilon, row_of(out, row), width);
    });
  }

  void rope_and_append(const RopeAndAppend& args) override {
    if (args.qkv.shape[0] == 0) return;
    device::for_each_row(threads_, args.qkv.shape[0], args.qkv.shape[1],
                         [&](std::int64_t token) { rows_.rotate(args, token); });
    const TensorView heads = args.qkv.split_last(args.cache.k.shape[3]);
    const std::int64_t kv_heads = args.cache.k.shape[2];
    attention::cpu::append(args.cache, heads.slice(1, heads.shape[1] - 2 * kv_heads, kv_heads),
                           heads.slice(1, heads.shape[1] - kv_heads, kv_heads), args.slots);
  }

  void silu_and_multiply(const TensorView& gate_up, const TensorView& out) override {
    const std::int64_t width = out.shape[1];
    device::for_each_row(threads_, out.shape[0], 2 * width, [&](std::int64_t row) {
      const float* gate = row_of(gate_up, row);
      rows_.silu_and_multiply(gate, gate + width, row_of(out, row), width);
    });
  }

  void gather_rows(const TensorView& x, const TensorView& rows, const TensorView& out) override {
    device::for_each_row(threads_, rows.shape[0], x.shape[1], [&](std::int64_t row) {
      std::copy_n(row_of(x, rows.as<std::int32_t>()[row]), x.shape[1], row_of(out, row));
    });
  }

  void sample(const TensorView& logits, const TensorView& scratch, const SampleRule* rules,
              Sample* samples) override {
    const auto vocabulary = static_cast<int>(logits.shape[1]);
    const std::int64_t stride = vocabulary + device::cache_line_floats;
    auto* candidates = workspace_.reserve<float>(threads_ * stride);
    device::parallel_for(threads_, logits.shape[0], [&](std::int64_t row, int thread) {
      sampler_.sample({.logits = row_of(logits, row),
                       .edited = row_of(scratch, row),
                       .candidates = candidates + thread * stride,
                       .vocabulary = vocabulary},
                      rules[row], samples[row]);
    });
  }

 private:
  /// A task takes a band of tiles, which stays in its core's L2 cache, through a range of panels.
  void multiply(const Product& product, std::int64_t packed_bytes) const {
    constexpr std::int64_t band_bytes = 384 << 10;
    constexpr std::int64_t min_band_rows = 96;  // or the weights would be read too often
    constexpr std::int64_t min_task_weights = 32 << 10;
    const std::int64_t bands =
        std::min(ceil_div(packed_bytes, band_bytes), ceil_div(product.rows, min_band_rows));
    // Streaming wants long ranges; arithmetic wants tasks to spare for a thread that ends early.
    const std::int64_t panels = product.weights.panels();
    const std::int64_t wanted = product.tiles <= 2 ? threads_ : ceil_div(8 * threads_, bands);
    const std::int64_t worthwhile = ceil_div(
        product.tiles * product.weights.rows() * product.weights.depth(), min_task_weights);
    const std::int64_t ranges = std::min({panels, wanted, worthwhile});
    device::parallel_for(threads_, bands * ranges, [&](std::int64_t task, int /*thread*/) {
      linear_.multiply(product, share_of(product.tiles, bands, task / ranges),
                       share_of(panels, ranges, task % ranges));
    });
  }

  DType dtype_;
  device::Isa isa_;
  int threads_;
  LinearKernel linear_;
  RowKernels rows_;
  SamplerKernels sampler_;
  WeightArena arena_;
  device::AlignedBuffer workspace_;  ///< holds nothing between calls
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Ops> make_cpu_ops(DType dtype) {
  require(dtype == DType::bf16 || dtype == DType::f16,
          "ops: weights must be bfloat16 or float16, but they are ", dtype);
  return std::make_unique<cpu::CpuOps>(dtype, device::choose_isa());
}

}  // namespace octavo::ops
