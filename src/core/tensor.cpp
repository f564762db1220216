#include "octavo/tensor.h"

#include <algorithm>
#include <cstddef>
#include <ostream>
#include <utility>

#include "core/check.h"

namespace octavo {
namespace {

/// In the order of `DType`.
constexpr std::array<std::string_view, 8> dtype_names = {
    "float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "int32", "int64", "bool"};

void require_axis(const TensorView& view, int axis) {
  require(axis >= 0 && axis < view.rank, "tensor: ", view, " has no axis ", axis);
}

}  // namespace

std::string_view name_of(DType dtype) { return dtype_names.at(static_cast<std::size_t>(dtype)); }

DType parse_dtype(std::string_view name) {
  const auto* found = std::ranges::find(dtype_names, name);
  require(found != dtype_names.end(), "dtype: '", name,
          "' is none of float32, float16, bfloat16, fp8_e4m3, fp8_e5m2, int32, int64 and bool");
  return static_cast<DType>(found - dtype_names.begin());
}

TensorView TensorView::dense(void* data, DType dtype, Device device,
                             std::initializer_list<std::int64_t> shape) {
  const auto rank = static_cast<int>(shape.size());
  require(rank <= max_rank, "tensor: ", rank, " axes are more than the ", max_rank, " supported");
  TensorView view{.data = data, .dtype = dtype, .device = device, .rank = rank};
  std::ranges::copy(shape, view.shape.begin());
  std::int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

std::int64_t TensorView::elements() const {
  std::int64_t count = rank > 0 ? 1 : 0;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

TensorView TensorView::slice(int axis, std::int64_t begin, std::int64_t count) const {
  require_axis(*this, axis);
  require(begin >= 0 && count >= 0 && begin + count <= shape[axis], "tensor: [", begin, ", ",
          begin + count, ") is outside axis ", axis, " of ", *this);
  TensorView view = *this;
  view.data = as<std::byte>() + begin * strides[axis] * size_of(dtype);
  view.shape[axis] = count;
  return view;
}

TensorView TensorView::select(int axis, std::int64_t index) const {
  TensorView view = slice(axis, index, 1);
  --view.rank;
  for (int later = axis; later < view.rank; ++later) {
    view.shape[later] = shape[later + 1];
    view.strides[later] = strides[later + 1];
  }
  view.shape[view.rank] = view.strides[view.rank] = 0;
  return view;
}

TensorView TensorView::transpose(int first, int second) const {
  require_axis(*this, first);
  require_axis(*this, second);
  TensorView view = *this;
  std::swap(view.shape[first], view.shape[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

TensorView TensorView::split_last(std::int64_t inner) const {
  require(rank > 0 && rank < max_rank && inner > 0 && shape[rank - 1] % inner == 0,
          "tensor: the last axis of ", *this, " cannot be split into runs of ", inner);
  TensorView view = *this;
  view.shape[rank] = inner;
  view.strides[rank] = strides[rank - 1];
  view.shape[rank - 1] /= inner;
  view.strides[rank - 1] *= inner;
  ++view.rank;
  return view;
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cuda() ? out << "cuda:" << device.index : out << "cpu";
}

std::ostream& operator<<(std::ostream& out, const TensorView& view) {
  out << view.dtype << '[';
  for (int axis = 0; axis < std::min(view.rank, TensorView::max_rank); ++axis) {
    out << (axis > 0 ? ", " : "") << view.shape[axis];
  }
  return out << "] on " << view.device;
}

}  // namespace octavo
