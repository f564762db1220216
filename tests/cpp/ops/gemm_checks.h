#pragma once

// Checks of GEMMs and their epilogues against sums in double.

#include <cstdint>
#include <memory>
#include <vector>

#include "ops/fixture.h"

namespace octavo::ops::testing {

constexpr Activation all_activations[] = {Activation::silu, Activation::gelu_tanh};

const char* name_of(Activation activation);
double activate(Activation activation, double x);

/// The outputs of a GEMM that are worked out on the host: all of a small one, and of a large one a
/// lattice that touches every tile, with the last row and column.
struct Spots {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride = 1;
  std::int64_t column_stride = 1;

  bool has_column(std::int64_t column) const {
    return column % column_stride == 0 || column == columns - 1;
  }
  /// For a column that it has.
  bool has(std::int64_t row, std::int64_t column) const {
    return (row + column / column_stride) % row_stride == 0 || row == rows - 1 ||
           column == columns - 1;
  }
};

struct GemmCase {
  int rows = 0;
  int outputs = 0;  ///< of a gated GEMM: its channels, so that the weights have twice as many rows
  int depth = 0;
  Encoding encoding = {};
  bool has_bias = false;
  Activation activation = Activation::silu;
  int declared_rows = 0;  ///< for which the scratch is made, if that is more
};

class GemmTest : public OpsTest {
 protected:
  /// A GEMM that is ready to run.
  struct Gemm {
    Weights weights;
    std::unique_ptr<Matrix> matrix;
    ScratchNeed need;
    TensorView plain;  ///< the input before rounding
    Decoded x;         ///< and after it
    std::vector<float> bias;
    Epilogue epilogue;
  };

  /// What a gated GEMM had, and what it made of that.
  struct Gating {
    const Weights& weights;
    std::int64_t expert = 0;
    const std::vector<float>& bias;  ///< may be empty
    Activation activation = Activation::silu;
    const Decoded& x;
    const Decoded& out;
    double sum_error = 0;
  };

  void check_linear(const GemmCase& test);
  /// `linear` with a residual, and then `norm`.
  void check_update(const GemmCase& test);
  /// With the output in each of `input_formats`.
  void check_gated(const GemmCase& test);

  Gemm prepare(const GemmCase& test, int weight_rows);
  /// `round`, `linear` and `settle`, in a scratch of their own.
  std::vector<float> multiply(const TensorView& x, const Matrix& weights,
                              const Epilogue& epilogue = {}, int declared_rows = 0);
  std::vector<float> project(const TensorView& x, const Matrix& weights,
                             const LogitRule& rule = {});

  /// Each spot costs `depth` multiplications, and each column needs `column_weights` weights.
  Spots choose_spots(std::int64_t rows, std::int64_t columns, std::int64_t depth,
                     std::int64_t column_weights) const;
  /// How far a sum of about 1 may be off, apart from the rounding of the result. `is_tiled` says
  /// that a GPU may take its kernels for many rows.
  double sum_error(Encoding encoding, Rounding rounding, bool is_tiled) const;
  void check_sums(const Gemm& gemm, const std::vector<float>& found, double relative);
  void check_gating(const Gating& gating, const Spots& spots, Mismatches& wrong) const;
};

}  // namespace octavo::ops::testing
