// Fills matrices, a few panels at a time, so that no second copy of one is ever held.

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
#include "ops/cpu/narrow_matrix.h"
#include "ops/cpu/packed_matrix.h"

namespace octavo::ops {
namespace cpu {
namespace {

// What a thread asks its source for at once. A checkpoint that stores a matrix transposed, as many
// narrow ones do, takes a read for each column of such a run.
constexpr std::int64_t wide_run_bytes = 1 << 20;
constexpr std::int64_t narrow_run_bytes = 4 << 20;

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

class CpuMatrixMaker final : public MatrixMaker {
 public:
  std::unique_ptr<Matrix> load(const MatrixShape& shape, const WeightFormat& format,
                               const RowSource& source) override {
    if (format.narrow) return load_narrow(shape, *format.narrow, source);
    const std::int64_t groups =
        format.dtype == DType::e4m3 ? std::max<std::int64_t>(format.groups(shape), 1) : 0;
    auto matrix = std::make_unique<PackedMatrix>(arena_, shape, format.dtype, groups);
    const bool quantizes = format.dtype == DType::e4m3 && format.scales.empty();
    const auto write = [&](std::int64_t row, const std::byte* elements) {
      if (quantizes) {
        std::vector<E4M3> codes(shape.columns);
        const float scale = quantize_row(elements, source.dtype, codes);
        matrix->write_row(row, codes.data(), &scale);
      } else {
        matrix->write_row(row, elements,
                          format.scales.empty() ? nullptr : format.scales_of(shape, row));
      }
    };
    const std::int64_t row_bytes = shape.columns * size_of(quantizes ? source.dtype : format.dtype);
    fill(*matrix, source, row_bytes, wide_run_bytes, write);
    return matrix;
  }

  std::unique_ptr<Matrix> random(const MatrixShape& shape, const WeightFormat& format,
                                 float deviation, std::uint64_t seed) override {
    if (format.narrow)
      return load_narrow(shape, *format.narrow, random_rows(*format.narrow, deviation, seed));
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
  std::unique_ptr<Matrix> load_narrow(const MatrixShape& shape, const NarrowFormat& format,
                                      const RowSource& source) {
    auto matrix = std::make_unique<NarrowMatrix>(arena_, shape, format);
    fill(*matrix, source, format.row().bytes, narrow_run_bytes,
         [&](std::int64_t row, const std::byte* parts) { matrix->write_row(row, parts, format); });
    return matrix;
  }

  /// Calls `write(row, its bytes)` for each of the stacked rows, on all threads.
  template <class Write>
  void fill(const PanelMatrix& matrix, const RowSource& source, std::int64_t row_bytes,
            std::int64_t run_bytes, const Write& write) const {
    const MatrixShape& shape = matrix.shape();
    const std::int64_t panel_rows = matrix.panel_shape().rows;
    const std::int64_t run = round_up(ceil_div(run_bytes, row_bytes), panel_rows);
    const auto first_row_of = [&](std::int64_t panel) {
      return panel / matrix.panels() * shape.rows + panel % matrix.panels() * panel_rows;
    };
    std::atomic<bool> has_failed = false;
    std::exception_ptr failure;  // the first, since none may leave a parallel loop
    // One range of panels a thread, so that two seldom wait for the same huge page to be zeroed.
    device::parallel_for(threads_, threads_, [&](std::int64_t task, int /*thread*/) {
      const Range panels = share_of(shape.experts * matrix.panels(), threads_, task);
      const Range rows = {first_row_of(panels.begin), first_row_of(panels.end)};
      try {
        const auto staged =
            std::make_unique_for_overwrite<std::byte[]>(std::min(run, rows.size()) * row_bytes);
        for (std::int64_t first = rows.begin; first < rows.end && !has_failed; first += run) {
          const std::int64_t count = std::min(run, rows.end - first);
          source.read(first, count, staged.get());
          for (std::int64_t i = 0; i < count; ++i) write(first + i, &staged[i * row_bytes]);
        }
      } catch (...) {
        if (!has_failed.exchange(true)) failure = std::current_exception();
      }
    });
    if (failure) std::rethrow_exception(failure);
  }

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
