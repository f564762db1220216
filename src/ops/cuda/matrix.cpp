#include "ops/cuda/matrix.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <utility>
#include <vector>

#include "core/integer.h"
#include "device/cuda/runtime.h"
#include "ops/cuda/hopper_gemms.h"

namespace octavo::ops::cuda {
namespace {

/// A power of two that keeps any sum of products of codes within FP16.
float damping(std::int64_t columns) {
  static_assert(448 * 448 / 4 < 65504);
  return 0.25F / static_cast<float>(std::bit_ceil(static_cast<std::uint64_t>(columns)));
}

/// Each block's scales are padded to `stride`.
std::vector<float> by_block(const MatrixShape& shape, const WeightFormat& format,
                            std::int64_t stride) {
  const std::int64_t groups = format.groups(shape);
  std::vector<float> table(std::ssize(format.scales) / groups * stride);
  for (std::int64_t block = 0; block * stride < std::ssize(table); ++block) {
    std::copy_n(&format.scales[block * groups], groups, &table[block * stride]);
  }
  return table;
}

}  // namespace

Generation choose_generation(Device device) {
  const int capability =
      10 * device::cuda::attribute(cudaDevAttrComputeCapabilityMajor, device.index) +
      device::cuda::attribute(cudaDevAttrComputeCapabilityMinor, device.index);
  Generation newest = capability >= 89 ? Generation::ada : Generation::ampere;
  if (capability == 90) newest = Generation::hopper;
  const Generation built = HopperGemms::are_built() ? Generation::hopper : Generation::ada;

  const char* setting = std::getenv("OCTAVO_CUDA_FP8");
  if (setting == nullptr || *setting == '\0') return std::min(newest, built);
  constexpr std::array<std::string_view, 3> names = {"ampere", "ada", "hopper"};
  const auto index = std::ranges::find(names, setting) - names.begin();
  require(index < std::ssize(names), "ops: OCTAVO_CUDA_FP8 is '", setting,
          "', but it must be ampere, ada or hopper");
  const auto asked = static_cast<Generation>(index);
  require<DeviceError>(asked <= newest, "ops: OCTAVO_CUDA_FP8 is ", setting,
                       ", but this GPU only goes up to ", names[static_cast<int>(newest)]);
  return std::min(asked, built);
}

Method choose_method(const MatrixShape& shape, const WeightFormat& format, Generation generation) {
  if (format.narrow || format.must_be_packed) return Method::packed;
  if (format.dtype != DType::e4m3)
    return shape.experts > 1 && generation < Generation::hopper ? Method::packed : Method::plain;
  const Rounding rounding = format.input.rounding;
  const Generation least =
      shape.experts > 1 || rounding == Rounding::per_group ? Generation::hopper : Generation::ada;
  if (generation < least || rounding == Rounding::none || shape.rows % 16 != 0)
    return Method::packed;
  if (rounding != Rounding::per_group) {
    return format.groups(shape) == 1 ? Method::scaled_later : Method::packed;
  }
  const bool has_blocks = format.block_rows == group_columns &&
                          format.groups(shape) == ceil_div(shape.columns, group_columns);
  const bool experts_keep_apart = shape.experts == 1 || shape.rows % group_columns == 0;
  return has_blocks && experts_keep_apart ? Method::block_scaled : Method::packed;
}

std::vector<float> scales_by_row(const MatrixShape& shape, const WeightFormat& format,
                                 float factor) {
  const std::int64_t groups = format.groups(shape);
  std::vector<float> table(shape.stacked_rows() * groups);
  for (std::int64_t row = 0; row < shape.stacked_rows(); ++row) {
    const float* scales = format.scales_of(shape, row);
    std::transform(scales, scales + groups, &table[row * groups],
                   [&](float scale) { return factor * scale; });
  }
  return table;
}

RowMajorMatrix::RowMajorMatrix(const MatrixShape& shape, device::Tensor elements,
                               const WeightFormat& format, Method method,
                               const device::Driver& driver, Stream stream)
    : CudaMatrix(shape, method), elements_(std::move(elements)) {
  weights_.elements = elements_;
  if (weights_.method == Method::plain) return;
  input_ = format.input;
  if (weights_.method == Method::scaled_later) weights_.factor = damping(shape.columns);

  std::vector<float> table;
  if (weights_.method == Method::block_scaled) {
    weights_.scale_stride = round_up(format.groups(shape), 4);  // TMA copies 16 bytes at least
    table = by_block(shape, format, weights_.scale_stride);
  } else {
    const float input_scale = input_.rounding == Rounding::fixed ? input_.fixed_scale : 1;
    table = scales_by_row(shape, format, input_scale / weights_.factor);
  }
  scales_ = {driver, DType::f32, {std::ssize(table)}};
  driver.copy(scales_.data, table.data(), scales_.bytes(), stream);
  weights_.scales = scales_.as<float>();
}

std::size_t RowMajorMatrix::bytes() const {
  return elements_.bytes() + (scales_ ? scales_.bytes() : 0);
}

std::string_view RowMajorMatrix::kind() const {
  return weights_.method == Method::plain ? name_of(elements_.dtype) : "fp8";
}

}  // namespace octavo::ops::cuda
