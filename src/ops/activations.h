#pragma once

// The activations on either side of a GEMM. Neither type is a `TensorView`, since slicing one would
// lose its scales. Both only point to memory, which usually lies in a `Scratch`.

#include <cstdint>

#include "core/host_device.h"
#include "core/integer.h"
#include "octavo/tensor.h"

namespace octavo::ops {

/// The columns that share a scale, where a row has more than one. A block is this many rows of
/// them.
constexpr int group_columns = 128;

/// The scale that makes `peak` e4m3's largest number. It is positive for a peak of 0 too.
OCTAVO_HOST_DEVICE constexpr float scale_for_peak(float peak) {
  return (peak > 0x1p-64F ? peak : 0x1p-64F) / 448;
}

/// How a GEMM's input is rounded to e4m3, on a device that multiplies in FP8.
enum class Rounding : std::uint8_t {
  none,       ///< never: FP8 weights are widened instead
  fixed,      ///< with a scale that comes with the weights
  per_row,    ///< with the `scale_for_peak` of each row
  per_group,  ///< and of each group of its columns
};

/// The form in which a matrix wants its input.
struct InputFormat {
  Rounding rounding = Rounding::none;
  float fixed_scale = 1;
  bool keeps_plain = false;  ///< another matrix wants the same input unrounded
};

/// Memory for activations has room for a multiple of this many rows.
constexpr int row_multiple = 4;

/// A GEMM's input. Real value = element × scale.
struct Operand {
  TensorView elements = {};  ///< [rows, width]: plain activations, or e4m3 codes
  InputFormat format = {};
  /// [rows] for `Rounding::per_row`, [groups, `scale_stride()`] for `Rounding::per_group`.
  float* scales = nullptr;
  /// If it is rounded and the format `keeps_plain`: the values before that, from `norm` or `round`.
  TensorView plain = {};

  OCTAVO_HOST_DEVICE std::int64_t rows() const { return elements.shape[0]; }
  OCTAVO_HOST_DEVICE std::int64_t width() const { return elements.shape[1]; }
  OCTAVO_HOST_DEVICE std::int64_t scale_stride() const { return round_up(rows(), row_multiple); }
};

/// Experts' outputs that are yet to be summed: for each token, Σ weight × outputs[row], in the
/// order of its choices.
struct Mixture {
  const void* outputs = nullptr;       ///< [sorted rows, width], plain activations
  const std::int32_t* rows = nullptr;  ///< as in `Routing`
  const float* weights = nullptr;
  int top_k = 0;
  /// Optional: [width]. The rest of the `Result` is multiplied by the sigmoid of this · the token.
  const float* shared_gate = nullptr;
  const void* tokens = nullptr;  ///< as `Routing::unsorted`
  /// The rest of the `Result` is plain elements, from the kernel that wrote `outputs`. Otherwise it
  /// is older than the first grouped GEMM.
  bool is_shared_new = false;
};

/// A GEMM's output. A GPU leaves its last steps to the op that reads it, which saves a pass:
///
///     value = (element × the scales, or the sum of the partials) + bias + the mixture
///
/// Whatever is null is left out. On the CPU that is everything but the elements.
struct Result {
  static constexpr int max_splits = 4;

  /// [rows, width], or absent if there is no result. It is the room into which the values settle.
  TensorView elements = {};
  bool is_blank = false;              ///< the elements are unwritten, and count as zeros
  const float* row_scales = nullptr;  ///< only with `column_scales`
  const float* column_scales = nullptr;
  const float* partials = nullptr;  ///< [splits, rows, width], in place of the elements
  int splits = 0;
  const float* bias = nullptr;
  Mixture mixture = {};

  explicit operator bool() const { return static_cast<bool>(elements); }
  /// Whether the elements are the values.
  bool is_settled() const {
    return !is_blank && column_scales == nullptr && partials == nullptr && bias == nullptr &&
           mixture.outputs == nullptr;
  }
};

}  // namespace octavo::ops
