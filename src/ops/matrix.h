#pragma once

// Weights on a device, and how they get there.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "ops/activations.h"
#include "ops/narrow.h"

namespace octavo::ops {

/// One matrix, or a stack of them with one for each expert.
struct MatrixShape {
  std::int64_t rows = 0;  ///< of each: its outputs
  std::int64_t columns = 0;
  std::int64_t experts = 1;

  std::int64_t stacked_rows() const { return experts * rows; }
};

/// How a matrix's values are encoded. Real value = element × scale.
struct WeightFormat {
  DType dtype = DType::bf16;  ///< BF16, FP16 or e4m3
  /// For e4m3: [experts, ceil(rows / `block_rows`), 1 or groups of columns]. If empty, the weights
  /// come in a wider type, and each row is rounded with its `scale_for_peak`.
  std::vector<float> scales = {};
  int block_rows = 1;      ///< that share their scales: 1, or `group_columns`
  InputFormat input = {};  ///< that the checkpoint asks for; the device may take it plain instead
  /// If set, it alone describes the weights, and their input is plain.
  std::optional<NarrowFormat> narrow = {};
  /// A GPU keeps it for its packed GEMM, and so it can be neither an embedding nor a router.
  bool must_be_packed = false;

  std::int64_t groups(const MatrixShape& shape) const {
    return std::ssize(scales) / (shape.experts * ceil_div(shape.rows, block_rows));
  }
  /// The `groups` scales of one of the stacked rows.
  const float* scales_of(const MatrixShape& shape, std::int64_t row) const {
    const std::int64_t block =
        row / shape.rows * ceil_div(shape.rows, block_rows) + row % shape.rows / block_rows;
    return &scales[block * groups(shape)];
  }
};

/// Weights in their device's own layout. Only `Ops` of that device read them.
class Matrix {
 public:
  explicit Matrix(const MatrixShape& shape) : shape_(shape) {}
  virtual ~Matrix() = default;

  const MatrixShape& shape() const { return shape_; }
  virtual InputFormat input() const { return {}; }
  virtual std::size_t bytes() const = 0;
  /// How it is held and multiplied, for people, such as "widened fp8".
  virtual std::string_view kind() const = 0;

 private:
  MatrixShape shape_;
};

/// Writes `count` of the stacked rows, from `first` on, densely to host memory. Their type is the
/// format's, or, if that is e4m3 without scales, `RowSource::dtype`. The rows of a narrow format
/// are each a `NarrowRow`.
struct RowSource {
  DType dtype = DType::bf16;
  /// Several threads call it at once, for runs of a few MiB at most. What it throws is passed on.
  std::function<void(std::int64_t first, std::int64_t count, void* target)> read = {};
};

/// The rows of `NarrowFormat::draw`. It refers to `format`.
inline RowSource random_rows(const NarrowFormat& format, float deviation, std::uint64_t seed) {
  return {.read = [&format, deviation, seed](std::int64_t first, std::int64_t count, void* target) {
    for (std::int64_t i = 0; i < count; ++i)
      format.draw(deviation, seed, first + i,
                  static_cast<std::byte*>(target) + i * format.row().bytes);
  }};
}

/// Makes matrices on one device. Each is ready on return, and may outlive its maker.
class MatrixMaker {
 public:
  virtual ~MatrixMaker() = default;

  virtual std::unique_ptr<Matrix> load(const MatrixShape& shape, const WeightFormat& format,
                                       const RowSource& source) = 0;
  /// Element c of stacked row r is `deviation × random_bell(seed, r × columns + c)`. An e4m3 format
  /// must have scales. The rows of a narrow format are those of `NarrowFormat::draw`.
  virtual std::unique_ptr<Matrix> random(const MatrixShape& shape, const WeightFormat& format,
                                         float deviation, std::uint64_t seed) = 0;
};

// `dtype`, BF16 or FP16, is the model's 16-bit type.
std::unique_ptr<MatrixMaker> make_cpu_matrix_maker(DType dtype);
std::unique_ptr<MatrixMaker> make_cuda_matrix_maker(int index, DType dtype);

inline std::unique_ptr<MatrixMaker> make_matrix_maker(Device device, DType dtype) {
  return device.is_cuda() ? make_cuda_matrix_maker(device.index, dtype)
                          : make_cpu_matrix_maker(dtype);
}

}  // namespace octavo::ops
