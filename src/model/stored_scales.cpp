#include "model/stored_scales.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/integer.h"

namespace octavo::model {
namespace {

using ops::group_columns;

/// Without trailing axes of 1, so that [], [1] and [1, 1] are alike.
Shape trimmed(Shape shape) {
  while (!shape.empty() && shape.back() == 1) shape.pop_back();
  return shape;
}

/// `shape` for each of the weight's matrices.
Shape for_each_matrix(const FoundTensor& weight, Shape shape) {
  if (weight.shape().size() == 3) shape.insert(shape.begin(), weight.shape().front());
  return shape;
}

bool has_shape(const FoundTensor& scales, const FoundTensor& weight, const Shape& each) {
  return trimmed(scales.shape()) == trimmed(for_each_matrix(weight, each));
}

std::vector<float> read_checked(const FoundTensor& tensor) {
  std::vector<float> scales = tensor.floats();
  for (const float scale : scales) {
    require(std::isfinite(scale) && scale > 0, "model.load: ", tensor.name(), " holds ", scale,
            ", but a scale must be positive and finite; quantise the model again");
  }
  return scales;
}

}  // namespace

StoredScales::StoredScales(const FoundTensor& scales, const FoundTensor& weight, Range columns) {
  const bool is_stacked = weight.shape().size() == 3;
  const std::int64_t rows = weight.shape()[is_stacked ? 1 : 0];
  const Shape blocks = {ceil_div(rows, group_columns),
                        ceil_div(weight.shape().back(), group_columns)};
  if (has_shape(scales, weight, {rows})) {
    rows_each_ = 1;
  } else if (has_shape(scales, weight, blocks)) {
    require(columns.begin % group_columns == 0 || blocks[1] == 1, "model.load: a rank's share of ",
            weight.name(), " starts at column ", columns.begin,
            ", inside a block of scales; use fewer ranks");
    has_blocks_ = true;
    rows_each_ = group_columns;
    row_stride_ = blocks[1];
    groups_ = {columns.begin / group_columns, ceil_div(columns.count, group_columns)};
  } else if (has_shape(scales, weight, {1}) || trimmed(scales.shape()).empty()) {
    rows_each_ = rows;
  } else if (is_stacked && rows % 2 == 0 && has_shape(scales, weight, {2})) {
    rows_each_ = rows / 2;
  } else {
    fail("model.load: ", scales.name(), " is ", describe(scales.shape()), ", but the scales of ",
         describe(weight.shape()), " must be ", describe(for_each_matrix(weight, {1})), ", ",
         describe(for_each_matrix(weight, {rows, 1})), " or ",
         describe(for_each_matrix(weight, blocks)));
  }
  values_ = read_checked(scales);
  if (is_stacked && values_.size() > 1) expert_stride_ = std::ssize(values_) / weight.shape()[0];
}

float largest_scale(const FoundTensor& scales, const FoundTensor& weight) {
  if (!trimmed(scales.shape()).empty() && !has_shape(scales, weight, {1})) {
    fail("model.load: ", scales.name(), " is ", describe(scales.shape()),
         ", but it must be one number for each matrix");
  }
  return std::ranges::max(read_checked(scales));
}

}  // namespace octavo::model
