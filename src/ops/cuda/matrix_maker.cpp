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
#include "ops/cuda/packed/matrix.h"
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
    const TensorView wide =
        TensorView::dense(staged(target.elements.elements() * size_of(dtype_)), dtype_,
                          driver_.device(), {target.rows(), target.width()});
    std::vector<std::byte> stored(source.dtype == dtype_ ? 0
                                                         : wide.elements() * size_of(source.dtype));
    const auto read_converted = [&](std::int64_t row, std::int64_t count, void* rows) {
      source.read(row, count, stored.data());
      convert(stored.data(), source.dtype, rows, dtype_, wide.elements());
    };
    upload(stored.empty() ? source : RowSource{dtype_, read_converted}, first, wide);
    Queue(driver_.device(), *stream_).launch(wide, round_rows, wide, target);
    driver_.synchronize(*stream_);
  }

  /// Packs `count` narrow rows from `first` on.
  void pack(const RowSource& source, const NarrowFormat& format, std::int64_t first,
            std::int64_t count, const packed::PackTarget& target) {
    const NarrowRow parts = format.row();
    const std::size_t bytes = count * parts.bytes;
    source.read(first, count, pinned(bytes));
    auto* rows = static_cast<std::byte*>(staged(bytes));
    driver_.copy(rows, pinned_.get(), bytes, *stream_);
    const auto part = [&](bool exists, std::int64_t offset) {
      return packed::Strided{exists ? rows + offset : nullptr, parts.bytes};
    };
    const packed::StoredRows stored{.first = first,
                                    .count = count,
                                    .codes = part(true, 0),
                                    .scales = part(true, parts.scales),
                                    .zero_points = part(format.has_zero_points, parts.zero_points),
                                    .factors = part(format.has_factor, parts.factor),
                                    .scale_type = format.scale_type,
                                    .groups = format.group_count()};
    Queue(driver_.device(), *stream_).call(packed::pack, stored, target);
    driver_.synchronize(*stream_);
  }

 private:
  /// Device memory, until the next call.
  void* staged(std::size_t bytes) {
    if (bytes > staged_bytes_) {
      staged_bytes_ = std::max<std::size_t>(bytes, run_bytes);
      staged_ = driver_.allocate(staged_bytes_);
    }
    return staged_.get();
  }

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
  device::Allocation staged_;
  std::size_t staged_bytes_ = 0;
};

class CudaMatrixMaker final : public MatrixMaker {
 public:
  CudaMatrixMaker(std::shared_ptr<const device::Driver> driver, DType dtype)
      : driver_(std::move(driver)),
        dtype_(dtype),
        stream_(driver_->make_stream()),
        generation_(choose_generation(driver_->device())) {
    for (int i = 0; i < std::min(device::thread_count(), max_lanes); ++i)
      lanes_.emplace_back(*driver_, dtype);
  }

  std::unique_ptr<Matrix> load(const MatrixShape& shape, const WeightFormat& format,
                               const RowSource& source) override {
    if (format.narrow) return load_narrow(shape, format, source);
    const device::Tensor elements = allocate(shape, format);
    if (format.dtype == DType::e4m3 && format.scales.empty()) {
      WeightFormat found = format;
      found.scales = quantize(source, elements);
      return adopt(shape, elements, found);
    }
    for_each_run(shape.stacked_rows(), shape.columns * size_of(format.dtype),
                 [&](Lane& lane, std::int64_t first, std::int64_t count) {
                   lane.upload(source, first, elements.slice(0, first, count));
                 });
    return adopt(shape, elements, format);
  }

  std::unique_ptr<Matrix> random(const MatrixShape& shape, const WeightFormat& format,
                                 float deviation, std::uint64_t seed) override {
    if (format.narrow)
      return load_narrow(shape, format, random_rows(*format.narrow, deviation, seed));
    const device::Tensor elements = allocate(shape, format);
    Queue(driver_->device(), *stream_).launch(elements, fill_random, elements, deviation, seed);
    return adopt(shape, elements, format);
  }

 private:
  template <class Name>
  static void require_columns(const MatrixShape& shape, int multiple, const Name& name) {
    require(shape.columns % multiple == 0, "ops: a ", name, " weight matrix has ", shape.columns,
            " columns, but on a GPU that must be a multiple of ", multiple, "; use the CPU");
  }

  device::Tensor allocate(const MatrixShape& shape, const WeightFormat& format) const {
    require_columns(shape, 16 / size_of(format.dtype), format.dtype);
    return {*driver_, format.dtype, {shape.stacked_rows(), shape.columns}};
  }

  /// `fill(target)` packs all rows, and may leave work on the maker's stream.
  template <class Fill>
  std::unique_ptr<Matrix> make_packed(const MatrixShape& shape, const WeightFormat& format,
                                      const Fill& fill) const {
    auto matrix = std::make_unique<packed::PackedMatrix>(shape, format, dtype_, *driver_, *stream_);
    driver_->synchronize(*stream_);
    fill(matrix->target());
    driver_->synchronize(*stream_);
    matrix->finish();
    return matrix;
  }

  std::unique_ptr<Matrix> load_narrow(const MatrixShape& shape, const WeightFormat& format,
                                      const RowSource& source) {
    const NarrowFormat& narrow = *format.narrow;
    require_columns(shape, 16 / size_of(dtype_), narrow.name());
    return make_packed(shape, format, [&](const packed::PackTarget& target) {
      for_each_run(shape.stacked_rows(), narrow.row().bytes,
                   [&](Lane& lane, std::int64_t first, std::int64_t count) {
                     lane.pack(source, narrow, first, count, target);
                   });
    });
  }

  /// From row-major e4m3 or 16-bit `elements`.
  std::unique_ptr<Matrix> repack(const MatrixShape& shape, const TensorView& elements,
                                 const WeightFormat& format) const {
    const std::int64_t groups = format.groups(shape);
    device::Tensor scales;
    if (groups > 0) {
      scales = {*driver_, DType::f32, {shape.stacked_rows(), groups}};
      driver_->copy(scales.data, scales_by_row(shape, format, 1).data(), scales.bytes(), *stream_);
    }
    const packed::StoredRows stored{
        .count = shape.stacked_rows(),
        .codes = {elements.as<std::byte>(), shape.columns * size_of(elements.dtype)},
        .scales = {scales.as<std::byte>(), groups * size_of(DType::f32)},
        .groups = static_cast<int>(groups)};
    return make_packed(shape, format, [&](const packed::PackTarget& target) {
      Queue(driver_->device(), *stream_).call(packed::pack, stored, target);
    });
  }

  /// Fills `codes`, and returns each row's scale.
  std::vector<float> quantize(const RowSource& source, const TensorView& codes) {
    const device::Tensor scales(*driver_, DType::f32, {codes.shape[0]});
    for_each_run(
        codes.shape[0], codes.shape[1] * size_of(source.dtype),
        [&](Lane& lane, std::int64_t first, std::int64_t count) {
          lane.quantize(
              source, first,
              {codes.slice(0, first, count), {Rounding::per_row}, scales.as<float>() + first});
        });
    std::vector<float> found(codes.shape[0]);
    driver_->copy(found.data(), scales.data, scales.bytes(), *stream_);
    driver_->synchronize(*stream_);
    return found;
  }

  /// Calls `visit(lane, first, count)` on all lanes, for runs of a source's rows.
  template <class Visit>
  void for_each_run(std::int64_t rows, std::int64_t row_bytes, const Visit& visit) {
    const std::int64_t step = std::max<std::int64_t>(1, run_bytes / row_bytes);
    std::vector<std::exception_ptr> failures(lanes_.size());
    device::parallel_for(static_cast<int>(lanes_.size()), ceil_div(rows, step),
                         [&](std::int64_t run, int lane) {
                           if (failures[lane]) return;
                           try {
                             visit(lanes_[lane], run * step, std::min(step, rows - run * step));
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
    const Method method = choose_method(shape, format, generation_);
    if (method == Method::packed) return repack(shape, elements, format);
    auto matrix =
        std::make_unique<RowMajorMatrix>(shape, elements, format, method, *driver_, *stream_);
    driver_->synchronize(*stream_);
    return matrix;
  }

  std::shared_ptr<const device::Driver> driver_;
  DType dtype_;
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
