#include "ops/ops.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/codec.h"
#include "core/integer.h"
#include "device/cuda/runtime.h"
#include "ops/cuda/cublaslt.h"
#include "ops/cuda/hopper_products.h"
#include "ops/cuda/kernels.h"
#include "ops/cuda/matrix.h"

namespace octavo::ops {
namespace {

using device::cuda::check;
using device::cuda::DeviceScope;

using cuda::CudaMatrix;
using cuda::Method;

const CudaMatrix& native(const Matrix& matrix) { return static_cast<const CudaMatrix&>(matrix); }

/// How many rows of e4m3 weights are widened at once: about 128 MiB of them.
std::int64_t slab_rows(const TensorView& weights) {
  return std::min(weights.shape[0], round_up(ceil_div(1 << 26, weights.shape[1]), 256));
}

class CudaOps final : public Ops {
 public:
  CudaOps(std::shared_ptr<const device::Driver> driver, DType dtype, Stream stream)
      : driver_(std::move(driver)),
        dtype_(dtype),
        stream_(stream),
        cublas_(*driver_),
        generation_(cuda::choose_generation(driver_->device())) {
    if (generation_ == cuda::Generation::hopper) hopper_ = cuda::HopperProducts::make(*driver_);
    if (!cublas_.scales_blocks()) generation_ = std::min(generation_, cuda::Generation::ada);
  }

  std::string name() const override { return "cuda cuBLASLt"; }
  DType activation_dtype() const override { return dtype_; }

  std::unique_ptr<Matrix> load_matrix(std::span<const TensorView> parts,
                                      const std::optional<Fp8Format>& fp8) override {
    std::int64_t rows = 0;
    for (const TensorView& part : parts) rows += part.shape[0];
    const bool has_codes = fp8 && !fp8->scales.empty();
    const device::Tensor stacked = allocate(has_codes, rows, parts[0].shape[1]);
    std::int64_t row = 0;
    for (const TensorView& part : parts) {
      upload(part, stacked.slice(0, row, part.shape[0]));
      row += part.shape[0];
    }
    return fp8 && !has_codes ? quantize(stacked, *fp8) : adopt(stacked, fp8);
  }

  std::unique_ptr<Matrix> random_matrix(std::int64_t rows, std::int64_t columns, float deviation,
                                        std::uint64_t seed,
                                        const std::optional<Fp8Format>& fp8) override {
    const device::Tensor elements = allocate(fp8.has_value(), rows, columns);
    launch(elements, cuda::fill_random, elements, deviation, seed);
    return adopt(elements, fp8);
  }

  std::size_t reserve_operands(std::int64_t max_rows) override {
    std::size_t bytes = 0;
    if (max_rows > cuda::max_widened_tokens && largest_slab_ > 0) {
      slab_ = {*driver_, dtype_, {largest_slab_}};
      bytes = slab_.bytes();
    }
    if (widest_operand_ == 0) return bytes;
    const std::int64_t rows = round_up(max_rows, row_multiple);
    codes_ = {*driver_, DType::e4m3, {rows, widest_operand_}};
    row_scales_ = {*driver_, DType::f32, {rows}};
    group_scales_ = {*driver_, DType::f32, {ceil_div(widest_operand_, group_columns), rows}};
    return bytes + codes_.bytes() + row_scales_.bytes() + group_scales_.bytes();
  }

  Operand operand_for(const Matrix& matrix, const TensorView& plain) override {
    const CudaMatrix& weights = native(matrix);
    if (weights.rounding == Rounding::none) return plain;
    Operand operand =
        TensorView::dense(codes_.data, DType::e4m3, plain.device, {plain.shape[0], plain.shape[1]});
    operand.rounding = weights.rounding;
    operand.fixed_scale = weights.input_scale;
    if (weights.rounding == Rounding::per_row) operand.scales = row_scales_.as<float>();
    if (weights.rounding == Rounding::per_group) operand.scales = group_scales_.as<float>();
    return operand;
  }

  Operand round_for(const Matrix& weights, const TensorView& plain) override {
    const Operand operand = operand_for(weights, plain);
    if (operand.rounding != Rounding::none) launch(plain, cuda::convert_rows, plain, operand);
    return operand;
  }

  TensorView settle(const Result& result) override {
    const TensorView plain = result;
    if (!result.is_settled()) launch(plain, cuda::convert_rows, result, plain);
    return plain;
  }

  void fill_placeholders(const TensorView& tokens, const Sample* previous) override {
    launch(tokens, cuda::fill_placeholders, tokens, previous);
  }

  void embed(const Matrix& table, const TensorView& tokens, const TensorView& out) override {
    gather_rows(native(table).elements, tokens, out);
  }

  Result linear(const Operand& x, const Matrix& matrix, const TensorView& out) override {
    const CudaMatrix& weights = native(matrix);
    std::optional<Result> own;
    if (hopper_)
      launch(x, [&](cudaStream_t stream) { own = hopper_->linear(x, weights, out, stream); });
    if (own) return *own;
    const auto* scales = weights.scales.as<float>();
    cuda::Product product{.x = x, .weights = weights.elements, .out = out};
    Result result = out;
    switch (weights.method) {
      case Method::plain: break;
      case Method::widened:
        multiply_widened({x, weights.elements, scales, weights.group_stride(), out});
        return result;
      case Method::scaled_later:
        product.factor = weights.damping();
        result.row_scales = x.scales;
        result.column_scales = scales;
        break;
      case Method::block_scaled:
        product.x.shape[0] = product.out.shape[0] = round_up(x.shape[0], row_multiple);
        product.block_scales = scales;
        product.group_scales = x.scales;
        break;
    }
    launch(x, [&](cudaStream_t stream) { cublas_.multiply(product, stream); });
    return result;
  }

  Result linear_update(const Operand& x, const Matrix& matrix, const TensorView& out,
                       const TensorView& residual) override {
    bool is_added = false;
    if (hopper_) {
      launch(x, [&](cudaStream_t stream) {
        is_added = hopper_->add_linear(x, native(matrix), residual, stream);
      });
    }
    return is_added ? Result{} : linear(x, matrix, out);
  }

  void add_and_norm(const TensorView& residual, const Result& update, const TensorView& weight,
                    float epsilon, const Operand& out) override {
    launch(out, cuda::add_and_norm, residual, update, weight, epsilon, out);
  }

  void rope_and_append(const RopeAndAppend& args) override {
    launch(args.qkv, cuda::rope_and_append, args);
  }

  void silu_and_multiply(const Result& gate_up, const Operand& out) override {
    launch(out, cuda::silu_and_multiply, gate_up, out);
  }

  void gated_linear(const Operand& x, const Matrix& matrix, const TensorView& scratch,
                    const Operand& out) override {
    const bool rounds = out.rounding != Rounding::none;
    TensorView plain = out;
    if (rounds) {  // until a row's scale is known, its values need more range than FP16 has
      plain =
          TensorView::dense(scratch.data, DType::bf16, out.device, {out.shape[0], out.shape[1]});
    }
    bool is_done = false;
    if (hopper_) {
      launch(x, [&](cudaStream_t stream) {
        is_done = hopper_->gated_linear(x, native(matrix), plain, stream);
      });
    }
    if (!is_done) Ops::gated_linear(x, matrix, scratch, out);
    if (is_done && rounds) launch(plain, cuda::convert_rows, plain, out);
  }

  void gather_rows(const TensorView& x, const TensorView& rows, const TensorView& out) override {
    launch(out, cuda::gather_rows, x, rows, out);
  }

  void compare(const TensorView& reference, const TensorView& logits, const TensorView& targets,
               Comparison* out) override {
    launch(logits, cuda::compare, reference, logits, targets, out);
  }

  void sample(const TensorView& logits, const TensorView& scratch, const SampleRule* rules,
              Sample* samples) override {
    launch(logits, cuda::sample, logits, scratch, rules, samples);
  }

 private:
  /// Calls a launcher on this device and stream, unless `rows` has none.
  template <class Launcher, class... Arguments>
  void launch(const TensorView& rows, Launcher launcher, const Arguments&... arguments) {
    if (rows.shape[0] == 0) return;
    const DeviceScope scope(driver_->device().index);
    launcher(arguments..., device::cuda::native(stream_));
    check(cudaGetLastError(), "ops: launching a kernel");
  }

  /// Many tokens repay a pass that widens the weights, a slab at a time, for cuBLASLt.
  void multiply_widened(const cuda::WidenedProduct& whole) {
    if (whole.x.shape[0] <= cuda::max_widened_tokens) {
      launch(whole.x, cuda::multiply_widened, whole);
      return;
    }
    const std::int64_t step = slab_rows(whole.weights);
    for (std::int64_t first = 0; first < whole.weights.shape[0]; first += step) {
      const std::int64_t rows = std::min(step, whole.weights.shape[0] - first);
      const TensorView wide =
          TensorView::dense(slab_.data, dtype_, slab_.device, {rows, whole.weights.shape[1]});
      launch(wide, cuda::widen_weights, whole.weights.slice(0, first, rows), whole.scales + first,
             whole.group_stride, wide);
      const cuda::Product product{
          .x = whole.x, .weights = wide, .out = whole.out.slice(1, first, rows)};
      launch(wide, [&](cudaStream_t stream) { cublas_.multiply(product, stream); });
    }
  }

  device::Tensor allocate(bool is_fp8, std::int64_t rows, std::int64_t columns) const {
    const DType dtype = is_fp8 ? DType::e4m3 : dtype_;
    const int multiple = 16 / size_of(dtype);
    require(columns % multiple == 0, "ops: a ", dtype, " weight matrix has ", columns,
            " columns, but on a GPU that must be a multiple of ", multiple, "; use the CPU");
    return {*driver_, dtype, {rows, columns}};
  }

  std::unique_ptr<Matrix> adopt(const device::Tensor& elements,
                                const std::optional<Fp8Format>& fp8) {
    auto matrix = fp8 ? std::make_unique<CudaMatrix>(elements, *fp8, generation_, *driver_, stream_)
                      : std::make_unique<CudaMatrix>(elements);
    if (matrix->rounding != Rounding::none) {
      widest_operand_ = std::max(widest_operand_, elements.shape[1]);
    }
    if (matrix->method == Method::widened) {
      largest_slab_ = std::max(largest_slab_, slab_rows(elements) * elements.shape[1]);
    }
    driver_->synchronize(stream_);
    return matrix;
  }

  /// Rounds each row of 16-bit weights as it would a row of activations.
  std::unique_ptr<Matrix> quantize(const TensorView& wide, Fp8Format fp8) {
    const device::Tensor codes = allocate(true, wide.shape[0], wide.shape[1]);
    const device::Tensor scales(*driver_, DType::f32, {wide.shape[0]});
    Operand target = codes;
    target.rounding = Rounding::per_row;
    target.scales = scales.as<float>();
    launch(wide, cuda::convert_rows, wide, target);
    fp8.scales.resize(wide.shape[0]);
    driver_->copy(fp8.scales.data(), scales.data, scales.bytes(), stream_);
    driver_->synchronize(stream_);
    return adopt(codes, fp8);
  }

  /// Copies a host matrix. One that is strided or of another type goes by way of a small buffer.
  void upload(const TensorView& source, const TensorView& target) {
    const std::int64_t columns = source.shape[1];
    const std::int64_t row_bytes = columns * size_of(target.dtype);
    if (source.dtype == target.dtype && source.strides[0] == columns) {
      driver_->copy(target.data, source.data, source.shape[0] * row_bytes, stream_);
      return;
    }
    const std::int64_t batch = std::max<std::int64_t>(1, (16 << 20) / row_bytes);
    std::vector<std::byte> buffer(std::min(batch, source.shape[0]) * row_bytes);
    for (std::int64_t first = 0; first < source.shape[0]; first += batch) {
      const std::int64_t rows = std::min(batch, source.shape[0] - first);
#pragma omp parallel for
      for (std::int64_t row = 0; row < rows; ++row) {
        convert(source.select(0, first + row).data, source.dtype, &buffer[row * row_bytes],
                target.dtype, columns);
      }
      driver_->copy(target.select(0, first).data, buffer.data(), rows * row_bytes, stream_);
    }
  }

  std::shared_ptr<const device::Driver> driver_;
  DType dtype_;
  Stream stream_;
  cuda::CublasLt cublas_;
  cuda::Generation generation_;
  std::unique_ptr<cuda::HopperProducts> hopper_;  ///< null on other GPUs
  // The room for one rounded operand.
  std::int64_t widest_operand_ = 0;
  device::Tensor codes_;
  device::Tensor row_scales_;
  device::Tensor group_scales_;
  // And for one slab of widened weights.
  std::int64_t largest_slab_ = 0;
  device::Tensor slab_;
};

}  // namespace

std::unique_ptr<Ops> make_cuda_ops(int index, DType dtype, Stream stream) {
  require(dtype == DType::bf16 || dtype == DType::f16,
          "ops: weights must be bfloat16 or float16, not ", dtype);
  auto driver = device::open_cuda(index);
  const DeviceScope scope(index);
  return std::make_unique<CudaOps>(std::move(driver), dtype, stream);
}

}  // namespace octavo::ops
