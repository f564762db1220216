#include "ops/ops.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/codec.h"
#include "device/cuda/runtime.h"
#include "ops/cuda/cublaslt.h"
#include "ops/cuda/kernels.h"

namespace octavo::ops {
namespace {

using device::cuda::check;
using device::cuda::DeviceScope;

/// Plain row-major.
struct CudaMatrix final : Matrix {
  CudaMatrix(const device::Driver& driver, DType dtype, std::int64_t rows, std::int64_t columns)
      : tensor(driver, dtype, {rows, columns}) {
    require(columns % 8 == 0, "ops: a weight matrix has ", columns,
            " columns, but on a GPU that must be a multiple of 8; use the CPU");
  }

  std::size_t bytes() const override { return tensor.bytes(); }

  device::Tensor tensor;
};

const TensorView& view_of(const Matrix& matrix) {
  return static_cast<const CudaMatrix&>(matrix).tensor;
}

class CudaOps final : public Ops {
 public:
  CudaOps(std::shared_ptr<const device::Driver> driver, DType dtype, Stream stream)
      : driver_(std::move(driver)), dtype_(dtype), stream_(stream), cublas_(*driver_) {}

  std::string name() const override { return "cuda cuBLASLt"; }
  DType activation_dtype() const override { return dtype_; }

  std::unique_ptr<Matrix> load_matrix(std::span<const TensorView> parts) override {
    std::int64_t rows = 0;
    for (const TensorView& part : parts) rows += part.shape[0];
    auto matrix = std::make_unique<CudaMatrix>(*driver_, dtype_, rows, parts[0].shape[1]);
    std::int64_t row = 0;
    for (const TensorView& part : parts) {
      upload(part, matrix->tensor.slice(0, row, part.shape[0]));
      row += part.shape[0];
    }
    driver_->synchronize(stream_);
    return matrix;
  }

  std::unique_ptr<Matrix> random_matrix(std::int64_t rows, std::int64_t columns, float deviation,
                                        std::uint64_t seed) override {
    auto matrix = std::make_unique<CudaMatrix>(*driver_, dtype_, rows, columns);
    launch(matrix->tensor, cuda::fill_random, matrix->tensor, deviation, seed);
    return matrix;
  }

  void fill_placeholders(const TensorView& tokens, const Sample* previous) override {
    launch(tokens, cuda::fill_placeholders, tokens, previous);
  }

  void embed(const Matrix& table, const TensorView& tokens, const TensorView& out) override {
    gather_rows(view_of(table), tokens, out);
  }

  void linear(const TensorView& x, const Matrix& weights, const TensorView& out) override {
    launch(x, [&](cudaStream_t stream) { cublas_.multiply(x, view_of(weights), out, stream); });
  }

  void add_and_norm(const TensorView& residual, const TensorView& update, const TensorView& weight,
                    float epsilon, const TensorView& out) override {
    launch(out, cuda::add_and_norm, residual, update, weight, epsilon, out);
  }

  void rope_and_append(const RopeAndAppend& args) override {
    launch(args.qkv, cuda::rope_and_append, args);
  }

  void silu_and_multiply(const TensorView& gate_up, const TensorView& out) override {
    launch(out, cuda::silu_and_multiply, gate_up, out);
  }

  void gather_rows(const TensorView& x, const TensorView& rows, const TensorView& out) override {
    launch(out, cuda::gather_rows, x, rows, out);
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

  /// Copies a host matrix. One that is strided or of another type goes by way of a small buffer.
  void upload(const TensorView& source, const TensorView& target) {
    const std::int64_t columns = source.shape[1];
    const std::int64_t row_bytes = columns * size_of(dtype_);
    if (source.dtype == dtype_ && source.strides[0] == columns) {
      driver_->copy(target.data, source.data, source.shape[0] * row_bytes, stream_);
      return;
    }
    const std::int64_t batch = std::max<std::int64_t>(1, (16 << 20) / row_bytes);
    std::vector<std::byte> buffer(std::min(batch, source.shape[0]) * row_bytes);
    for (std::int64_t first = 0; first < source.shape[0]; first += batch) {
      const std::int64_t rows = std::min(batch, source.shape[0] - first);
#pragma omp parallel for
      for (std::int64_t row = 0; row < rows; ++row) {
        convert(source.select(0, first + row).data, source.dtype, &buffer[row * row_bytes], dtype_,
                columns);
      }
      driver_->copy(target.select(0, first).data, buffer.data(), rows * row_bytes, stream_);
    }
  }

  std::shared_ptr<const device::Driver> driver_;
  DType dtype_;
  Stream stream_;
  cuda::CublasLt cublas_;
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
