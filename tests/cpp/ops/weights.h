#pragma once

// Random weights in every format. A formula gives each row, so the host never holds them all.

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <vector>

#include "ops/matrix.h"

namespace octavo::ops::testing {

constexpr Rounding all_roundings[] = {Rounding::none, Rounding::fixed, Rounding::per_row,
                                      Rounding::per_group};
constexpr float input_scale = 0.037F;

enum class Scales : std::uint8_t {
  none,  ///< the weights are 16-bit
  rows,
  blocks,
  broken_blocks,  ///< each row has its own for each group of columns
  found,          ///< the weights come in 16 bits, and are quantised as they are loaded
  // The rest are narrow formats.
  gptq,       ///< INT4 in groups of 128
  awq,        ///< INT4 with zero points, in groups of 32
  reordered,  ///< INT4 in groups of 64, whose columns each expert has in an order of its own
  int8,       ///< with zero points, in groups of 64
  mxfp4,
  nvfp4,
};

struct Encoding {
  Scales scales = Scales::none;
  Rounding rounding = Rounding::none;

  bool is_narrow() const { return scales >= Scales::gptq; }
  bool is_integer() const { return is_narrow() && scales < Scales::mxfp4; }
};

constexpr Encoding block_fp8 = {Scales::blocks, Rounding::per_group};

/// 16-bit weights, and e4m3 ones with each kind of scales and each rounding.
std::vector<Encoding> all_encodings();
/// One for each way of multiplying.
std::vector<Encoding> main_encodings();
std::vector<Encoding> narrow_encodings();

const char* name_of(Rounding rounding);
std::ostream& operator<<(std::ostream& out, Encoding encoding);

std::optional<NarrowFormat> narrow_format(const MatrixShape& shape, Encoding encoding);

/// Their products with inputs of about 1 are about 1.
struct Weights {
  MatrixShape shape;
  Encoding encoding;
  DType wide;  ///< the model's 16-bit type
  std::uint64_t seed = 2;
  std::optional<NarrowFormat> narrow = narrow_format(shape, encoding);

  WeightFormat format() const;
  /// It refers to this object.
  RowSource source() const;
  /// Small ones are loaded, and large ones drawn on the device.
  std::unique_ptr<Matrix> make(MatrixMaker& maker) const;

  std::vector<double> real_row(std::int64_t expert, std::int64_t row) const;
};

}  // namespace octavo::ops::testing
