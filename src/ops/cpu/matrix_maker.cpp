// Fills packed matrices, a panel at a time, so that no second copy of one is ever held.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <exception>
#include <vector>

#include "core/check.h"
#include "core/codec.h"
#include "core/random.h"
#include "device/cpu/threads.h"
#include "ops/cpu/kernels.h"

namespace octavo::ops {
namespace cpu {
namespace {

constexpr std::int64_t panel_rows = PackedMatrix::panel_rows;

/// Rounds a row of any wider type to e4m3, and returns its scale.
float quantize_row(const void* row, DType dtype, std::vector<E4M3>& codes) {
  std::vector<float> values(codes.size());
  convert(row, dtype, values.data(), DType::f32, std::ssize(values));
  float peak = 0;
  for (const float value : values) peak = std::max(peak, std::abs(value));
  const float scale = scale_for_peak(peak);
  const float inverse = 1 / scale;
  std::transform(values.begin(), values.end(), codes.begin(),
                 [&](float value) { return E4M3::from(value * inverse); });
  return scale;
}

/// Moves rows from a source into a matrix. Each thread has its own.
class PanelLoader {
 public:
  PanelLoader(PackedMatrix& matrix, const WeightFormat& format, const RowSource& source)
      : matrix_(matrix),
        format_(format),
        source_(source),
        quantizes_(format.dtype == DType::e4m3 && format.scales.empty()),
        row_bytes_(matrix.shape().columns * size_of(quantizes_ ? source.dtype : format.dtype)),
        staged_(panel_rows * row_bytes_),
        codes_(matrix.shape().columns) {}

  /// `panel` counts through all experts.
  void load(std::int64_t panel) {
    const MatrixShape& shape = matrix_.shape();
    const std::int64_t within = panel % matrix_.panels() * panel_rows;
    const std::int64_t first = panel / matrix_.panels() * shape.rows + within;
    const std::int64_t count = std::min(panel_rows, shape.rows - within);
    source_.read(first, count, staged_.data());
    for (std::int64_t i = 0; i < count; ++i) write(first + i, &staged_[i * row_bytes_]);
  }

 private:
  void write(std::int64_t row, const void* elements) {
    if (quantizes_) {
      const float scale = quantize_row(elements, source_.dtype, codes_);
      matrix_.write_row(row, codes_.data(), &scale);
    } else {
      matrix_.write_row(row, elements,
                        format_.scales.empty() ? nullptr : format_.scales_of(matrix_.shape(), row));
    }
  }

  PackedMatrix& matrix_;
  const WeightFormat& format_;
  const RowSource& source_;
  bool quantizes_;
  std::int64_t row_bytes_;
  std::vector<std::byte> staged_;  ///< a panel's rows, as the source writes them
  std::vector<E4M3> codes_;        ///< of one row
};

class CpuMatrixMaker final : public MatrixMaker {
 public:
  std::unique_ptr<Matrix> load(const MatrixShape& shape, const WeightFormat& format,
                               const RowSource& source) override {
    const std::int64_t groups =
        format.dtype == DType::e4m3 ? std::max<std::int64_t>(format.groups(shape), 1) : 0;
    auto matrix = std::make_unique<PackedMatrix>(arena_, shape, format.dtype, groups);
    std::atomic<bool> has_failed = false;
    std::exception_ptr failure;  // the first, since none may leave a parallel loop
    // One range of panels a thread, so that two seldom wait for the same huge page to be zeroed.
    device::parallel_for(threads_, threads_, [&](std::int64_t task, int /*thread*/) {
      const Range panels = share_of(shape.experts * matrix->panels(), threads_, task);
      try {
        PanelLoader loader(*matrix, format, source);
        for (std::int64_t i = panels.begin; i < panels.end && !has_failed; ++i) loader.load(i);
      } catch (...) {
        if (!has_failed.exchange(true)) failure = std::current_exception();
      }
    });
    if (failure) std::rethrow_exception(failure);
    return matrix;
  }

  std::unique_ptr<Matrix> random(const MatrixShape& shape, const WeightFormat& format,
                                 float deviation, std::uint64_t seed) override {
    require(format.dtype != DType::e4m3 || !format.scales.empty(),
            "ops: random e4m3 weights need scales");
    const auto draw = [&](std::int64_t first, std::int64_t count, void* target) {
      visit_float(format.dtype, [&]<class T>(T) {
        const std::int64_t start = first * shape.columns;
        const std::int64_t elements = count * shape.columns;
        for (std::int64_t i = 0; i < elements; ++i) {
          static_cast<T*>(target)[i] = narrow_to<T>(deviation * random_bell(seed, start + i));
        }
      });
    };
    return load(shape, format, {.dtype = format.dtype, .read = draw});
  }

 private:
  int threads_ = device::thread_count();
  WeightArena arena_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<MatrixMaker> make_cpu_matrix_maker(DType dtype) {
  cpu::require_model_dtype(dtype);
  return std::make_unique<cpu::CpuMatrixMaker>();
}

}  // namespace octavo::ops
