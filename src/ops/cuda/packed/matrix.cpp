#include "ops/cuda/packed/matrix.h"

#include <vector>

#include "core/check.h"
#include "ops/cuda/packed/columns.h"

namespace octavo::ops::cuda::packed {
namespace {

Codec codec_of(const WeightFormat& format) {
  if (!format.narrow) return format.dtype == DType::e4m3 ? Codec::e4m3 : Codec::wide;
  if (format.narrow->code == Code::int4) return Codec::int4;
  if (format.narrow->code == Code::int8) return Codec::int8;
  require(size_of(format.narrow->scale_type) == 1, "ops: on a GPU, FP4 needs scales of 8 bits");
  return Codec::e2m1;
}

std::vector<ColumnGroups> groups_of(const MatrixShape& shape, const WeightFormat& format) {
  if (format.narrow) return format.narrow->groups;
  const auto columns = static_cast<int>(shape.columns);
  return {ColumnGroups::in_order(0, columns, format.groups(shape) > 1 ? group_columns : columns)};
}

std::string_view kind_of(const WeightFormat& format) {
  if (format.narrow) return format.narrow->name();
  return format.dtype == DType::e4m3 ? "widened fp8" : name_of(format.dtype);
}

ExpertTable table_of(const TensorView& entries, bool is_by_expert) {
  if (!entries) return {};
  return {entries.as<std::int32_t>(), is_by_expert ? static_cast<int>(entries.shape[1]) : 0};
}

}  // namespace

PackedMatrix::PackedMatrix(const MatrixShape& shape, const WeightFormat& format, DType dtype,
                           const device::Driver& driver, Stream stream)
    : CudaMatrix(shape, Method::packed), kind_(kind_of(format)), dtype_(dtype) {
  const Codec codec = codec_of(format);
  const bool has_zero_points = format.narrow && format.narrow->has_zero_points;
  const std::vector<ColumnGroups> groups = groups_of(shape, format);
  const Columns columns = Columns::of(groups, codec, has_zero_points);
  const Layout layout = Layout::of(codec, has_zero_points, static_cast<int>(shape.rows),
                                   columns.count, columns.span_shift);
  const auto zeros = [&](DType type, std::int64_t strip_bytes) {
    if (strip_bytes == 0) return device::Tensor();
    device::Tensor made(driver, type, {shape.experts * layout.strips(), strip_bytes / 4});
    driver.fill(made.data, 0, made.bytes(), stream);
    return made;
  };
  const auto upload = [&](const std::vector<std::int32_t>& table) {
    if (table.empty()) return device::Tensor();
    const std::int64_t rows = std::ssize(groups);
    device::Tensor made(driver, DType::i32, {rows, std::ssize(table) / rows});
    driver.copy(made.data, table.data(), made.bytes(), stream);
    return made;
  };
  has_tables_by_expert_ = groups.size() > 1;
  codes_ = zeros(DType::i32, layout.strip_code_bytes);
  records_ = zeros(DType::i32, layout.strip_record_bytes);
  factors_ = zeros(DType::f32, strip_rows * sizeof(float));
  inputs_ = upload(columns.inputs);
  groups_ = upload(columns.groups);
  code_places_ = upload(columns.codes);
  weights_.elements = codes_;
  weights_.packed = {.layout = layout,
                     .codes = codes_.as<std::byte>(),
                     .records = records_.as<std::byte>(),
                     .factors = factors_.as<float>(),
                     .inputs = table_of(inputs_, has_tables_by_expert_)};
}

std::size_t PackedMatrix::bytes() const {
  return codes_.bytes() + factors_.bytes() + (records_ ? records_.bytes() : 0) +
         (inputs_ ? inputs_.bytes() : 0);
}

PackTarget PackedMatrix::target() const {
  return {.stack = weights_.packed,
          .rows = weights_.outputs,
          .math = dtype_,
          .groups = table_of(groups_, has_tables_by_expert_),
          .codes = table_of(code_places_, has_tables_by_expert_)};
}

}  // namespace octavo::ops::cuda::packed
