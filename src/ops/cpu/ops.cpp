// The CPU ops: each shares its rows among threads, and leaves the arithmetic to a kernel.

#include "ops/ops.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "attention/backend.h"
#include "attention/cpu/kernels.h"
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

/// Rounds a row of any wider type to e4m3, and returns its scale.
float quantize_row(const TensorView& row, E4M3* codes) {
  std::vector<float> values(row.shape[0]);
  convert(row.data, row.dtype, values.data(), DType::f32, row.shape[0]);
  float peak = 0;
  for (const float value : values) peak = std::max(peak, std::abs(value));
  const float scale = scale_for_peak(peak);
  const float inverse = 1 / scale;
  for (const float value : values) *codes++ = E4M3::from(value * inverse);
  return scale;
}

class CpuOps final : public Ops {
 public:
  CpuOps(DType dtype, device::Isa isa)
      : dtype_(dtype),
        isa_(isa),
        threads_(device::thread_count()),
        linear_(device::kernels_for<LinearKernels>(isa_)),
        rows_(device::kernels_for<RowKernels>(isa_)),
        sampler_(device::kernels_for<SamplerKernels>(isa_)) {}

  std::string name() const override { return concat("cpu ", name_of(isa_)); }
  DType activation_dtype() const override { return DType::f32; }

  void run_step(const std::function<void()>& step) override { device::with_team(threads_, step); }

  std::unique_ptr<Matrix> load_matrix(std::span<const TensorView> parts,
                                      const std::optional<Fp8Format>& fp8) override {
    std::int64_t rows = 0;
    for (const TensorView& part : parts) rows += part.shape[0];
    const std::int64_t columns = parts.front().shape[1];
    const DType dtype = fp8 ? DType::e4m3 : dtype_;
    const bool quantizes = fp8 && fp8->scales.empty();
    std::vector<float> found_scales(quantizes ? rows : 0);
    const auto read = [&](std::int64_t row, void* target) {
      const TensorView* part = parts.data();
      std::int64_t within = row;
      for (; within >= part->shape[0]; ++part) within -= part->shape[0];
      const TensorView source = part->select(0, within);
      if (quantizes) {
        found_scales[row] = quantize_row(source, static_cast<E4M3*>(target));
      } else {
        convert(source.data, source.dtype, target, dtype, columns);
      }
    };
    auto matrix = std::make_unique<PackedMatrix>(arena_, dtype, rows, columns, read, threads_);
    if (fp8) matrix->set_scales(quantizes ? found_scales : fp8->scales);
    return matrix;
  }

  std::unique_ptr<Matrix> random_matrix(std::int64_t rows, std::int64_t columns, float deviation,
                                        std::uint64_t seed,
                                        const std::optional<Fp8Format>& fp8) override {
    const DType dtype = fp8 ? DType::e4m3 : dtype_;
    const auto draw = [&](std::int64_t row, void* target) {
      visit_float(dtype, [&]<class T>(T) {
        for (std::int64_t column = 0; column < columns; ++column) {
          static_cast<T*>(target)[column] =
              narrow_to<T>(deviation * random_bell(seed, row * columns + column));
        }
      });
    };
    auto matrix = std::make_unique<PackedMatrix>(arena_, dtype, rows, columns, draw, threads_);
    if (fp8) matrix->set_scales(fp8->scales);
    return matrix;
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

  Result linear(const Operand& x, const Matrix& matrix, const TensorView& out) override {
    const PackedMatrix& weights = packed(matrix);
    const std::int64_t rows = x.shape[0];
    if (rows == 0) return out;
    const LinearKernel& kernel = kernel_for(weights);
    const std::int64_t packed_bytes = rows * weights.depth() * kernel.packed_bytes;
    const Product product = {.x = x.as<float>(),
                             .rows = rows,
                             .tiles = ceil_div(rows, kernel.max_tile_rows),
                             .packed = workspace_.reserve<std::byte>(packed_bytes),
                             .weights = weights,
                             .out = out.as<float>()};
    device::for_each_row(threads_, product.tiles, kernel.max_tile_rows * weights.depth(),
                         [&](std::int64_t tile) { kernel.pack(product, tile); });
    multiply(product, packed_bytes);
    return out;
  }

  void add_and_norm(const TensorView& residual, const Result& update, const TensorView& weight,
                    float epsilon, const Operand& out) override {
    const std::int64_t width = residual.shape[1];
    device::for_each_row(threads_, residual.shape[0], width, [&](std::int64_t row) {
      rows_.add_and_norm(row_of(residual, row), update ? row_of(update, row) : nullptr,
                         weight.as<float>(), epsilon, row_of(out, row), width);
    });
  }

  void rope_and_append(const RopeAndAppend& args) override {
    if (args.qkv.shape[0] == 0) return;
    device::for_each_row(threads_, args.qkv.shape[0], args.qkv.shape[1], [&](std::int64_t token) {
      rows_.rotate(args, token);
      if (args.saturated) count_saturated(args, token);
    });
    const TensorView heads = args.qkv.split_last(args.cache.k.shape[3]);
    const std::int64_t kv_heads = args.cache.k.shape[2];
    attention::cpu::append(args.cache, heads.slice(1, heads.shape[1] - 2 * kv_heads, kv_heads),
                           heads.slice(1, heads.shape[1] - kv_heads, kv_heads), args.slots);
  }

  void silu_and_multiply(const Result& gate_up, const Operand& out) override {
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

  void compare(const TensorView& reference, const TensorView& logits, const TensorView& targets,
               Comparison* out) override {
    device::parallel_for(threads_, logits.shape[0], [&](std::int64_t row, int /*thread*/) {
      out[row] = rows_.compare(row_of(reference, row), row_of(logits, row), logits.shape[1],
                               targets.as<std::int32_t>()[row]);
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
  const LinearKernel& kernel_for(const PackedMatrix& weights) const {
    if (weights.dtype() == DType::e4m3) return linear_.e4m3;
    return weights.dtype() == DType::bf16 ? linear_.bf16 : linear_.f16;
  }

  void count_saturated(const RopeAndAppend& args, std::int64_t token) const {
    if (args.slots.as<std::int64_t>()[token] < 0) return;
    const std::int64_t kv_heads = args.cache.k.shape[2];
    const std::int64_t head_dim = args.cache.k.shape[3];
    const float largest = largest_finite(args.cache.k.dtype);
    const float* head = row_of(args.qkv, token + 1) - 2 * kv_heads * head_dim;
    auto* total = args.saturated.as<std::int64_t>();
    for (const Scale* scale : {&args.cache.k_scale, &args.cache.v_scale}) {
      int count = 0;
      for (int index = 0; index < kv_heads; ++index, head += head_dim) {
        count +=
            rows_.count_above(head, head_dim, largest * attention::cpu::scale_of(*scale, index));
      }
      if (count > 0) std::atomic_ref(*total).fetch_add(count, std::memory_order_relaxed);
      ++total;
    }
  }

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
      kernel_for(product.weights)
          .multiply(product, share_of(product.tiles, bands, task / ranges),
                    share_of(panels, ranges, task % ranges));
    });
  }

  DType dtype_;
  device::Isa isa_;
  int threads_;
  LinearKernels linear_;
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
