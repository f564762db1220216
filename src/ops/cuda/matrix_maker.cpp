// Brings weights to a GPU.

#include <algorithm>
#include <exception>
#include <utility>
#include <vector>

#include "core/codec.h"
#include "core/integer.h"
#include "device/cpu/threads.h"
#include "ops/cuda/kernels.h"
#include "ops/cuda/matrix.h"
#include "ops/cuda/queue.h"

namespace octavo::ops {
namespace cuda {
namespace {

/// Reading a warm file takes a core for each 3 GB/s or so.
constexpr int max_lanes = 8;
constexpr std::int64_t run_bytes = 4 << 20;

/// One thread's way to the device: through a pinned buffer, on a stream of its own.
class Lane {
 public:
  Lane(const device::Driver& driver, DType dtype)
      : driver_(driver), dtype_(dtype), stream_(driver.make_stream()) {}

  /// Fills `target` with the source's rows from `first` on.
  void upload(const RowSource& source, std::int64_t first, const TensorView& target) {
    const std::size_t bytes = target.elements() * size_of(target.dtype);
    source.read(first, target.shape[0], pinned(bytes));
    driver_.copy(target.data, pinned_.get(), bytes, *stream_);
    driver_.synchronize(*stream_);
  }

  /// The same, but each row is rounded as a row of activations would be.
  void quantize(const RowSource& source, std::int64_t first, const Operand& target) {
    if (!wide_ || wide_.elements() < target.elements.elements()) {
      wide_ = {driver_, dtype_, {target.elements.elements()}};
    }
    const TensorView wide =
        TensorView::dense(wide_.data, dtype_, wide_.device, {target.rows(), target.width()});
    std::vector<std::byte> stored(source.dtype == dtype_ ? 0
                                                         : wide.elements() * size_of(source.dtype));
    const auto read_converted = [&](std::int64_t row, std::int64_t count, void* rows) {
      source.read(row, count, stored.data());
      convert(stored.data(), source.dtype, rows, dtype_, wide.elements());
    };
    upload(stored.empty() ? source : RowSource{dtype_, read_converted}, first, wide);
    Queue(driver_.device(), *stream_).launch(wide, convert_rows, Result{wide}, target);
    driver_.synchronize(*stream_);
  }

 private:
  void* pinned(std::size_t bytes) {
    if (bytes > pinned_bytes_) {
      pinned_bytes_ = std::max<std::size_t>(bytes, run_bytes);
      pinned_ = driver_.allocate_pinned(pinned_bytes_);
    }
    return pinned_.get();
  }

  const device::Driver& driver_;
  DType dtype_;
  std::shared_ptr<const Stream> stream_;
  device::Allocation pinned_;
  std::size_t pinned_bytes_ = 0;
  device::Tensor wide_;
};

class CudaMatrixMaker final : public MatrixMaker {
 public:
  CudaMatrixMaker(std::shared_ptr<const device::Driver> driver, DType dtype)
      : driver_(std::move(driver)),
        stream_(driver_->make_stream()),
        generation_(choose_generation(driver_->device())) {
    for (int i = 0; i < std::min(device::thread_count(), max_lanes); ++i)
      lanes_.emplace_back(*driver_, dtype);
  }

  std::unique_ptr<Matrix> load(const MatrixShape& shape, const WeightFormat& format,
                               const RowSource& source) override {
    const device::Tensor elements = allocate(shape, format);
    if (format.dtype == DType::e4m3 && format.scales.empty()) {
      return adopt(
          shape, elements,
          {.dtype = format.dtype, .scales = quantize(source, elements), .input = format.input});
    }
    for_each_run(elements, size_of(format.dtype),
                 [&](Lane& lane, std::int64_t first, const TensorView& run) {
                   lane.upload(source, first, run);
                 });
    return adopt(shape, elements, format);
  }

  std::unique_ptr<Matrix> random(const MatrixShape& shape, const WeightFormat& format,
                                 float deviation, std::uint64_t seed) override {
    const device::Tensor elements = allocate(shape, format);
    Queue(driver_->device(), *stream_).launch(elements, fill_random, elements, deviation, seed);
    return adopt(shape, elements, format);
  }

 private:
  device::Tensor allocate(const MatrixShape& shape, const WeightFormat& format) const {
    if (format.narrow) {
      fail("ops: ", format.narrow->name(), " weights do not run on a GPU; use the CPU");
    }
    const DType dtype = format.dtype;
    const int multiple = 16 / size_of(dtype);
    require(shape.columns % multiple == 0, "ops: a ", dtype, " weight matrix has ", shape.columns,
            " columns, but on a GPU that must be a multiple of ", multiple, "; use the CPU");
    return {*driver_, dtype, {shape.stacked_rows(), shape.columns}};
  }

  /// Fills `codes`, and returns each row's scale.
  std::vector<float> quantize(const RowSource& source, const TensorView& codes) {
    const device::Tensor scales(*driver_, DType::f32, {codes.shape[0]});
    for_each_run(
        codes, size_of(source.dtype), [&](Lane& lane, std::int64_t first, const TensorView& run) {
          lane.quantize(source, first, {run, {Rounding::per_row}, scales.as<float>() + first});
        });
    std::vector<float> found(codes.shape[0]);
    driver_->copy(found.data(), scales.data, scales.bytes(), *stream_);
    driver_->synchronize(*stream_);
    return found;
  }

  /// Calls `visit(lane, first, run)` on all lanes, for runs of the rows of `elements`.
  template <class Visit>
  void for_each_run(const TensorView& elements, int source_bytes, const Visit& visit) {
    const std::int64_t rows = elements.shape[0];
    const std::int64_t step =
        std::max<std::int64_t>(1, run_bytes / source_bytes / elements.shape[1]);
    std::vector<std::exception_ptr> failures(lanes_.size());
    device::parallel_for(
        static_cast<int>(lanes_.size()), ceil_div(rows, step), [&](std::int64_t run, int lane) {
          if (failures[lane]) return;
          try {
            visit(lanes_[lane], run * step,
                  elements.slice(0, run * step, std::min(step, rows - run * step)));
          } catch (...) {
            failures[lane] = std::current_exception();
          }
        });
    for (const std::exception_ptr& failure : failures) {
      if (failure) std::rethrow_exception(failure);
    }
  }

  std::unique_ptr<Matrix> adopt(const MatrixShape& shape, const device::Tensor& elements,
                                const WeightFormat& format) const {
    auto matrix =
        std::make_unique<CudaMatrix>(shape, elements, format, generation_, *driver_, *stream_);
    driver_->synchronize(*stream_);
    return matrix;
  }

  std::shared_ptr<const device::Driver> driver_;
  std::shared_ptr<const Stream> stream_;
  Generation generation_;
  std::vector<Lane> lanes_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<MatrixMaker> make_cuda_matrix_maker(int index, DType dtype) {
  require(dtype == DType::bf16 || dtype == DType::f16,
          "ops: weights must be bfloat16 or float16, not ", dtype);
  return std::make_unique<cuda::CudaMatrixMaker>(device::open_cuda(index), dtype);
}

}  // namespace octavo::ops
