#include "tensor.h"

#include <nanobind/stl/vector.h>

#include <array>
#include <utility>

#include "core/check.h"

namespace octavo::python {
namespace {

namespace nb = nanobind;
using Code = nb::dlpack::dtype_code;

constexpr std::array<std::pair<DType, Code>, 8> dlpack_codes = {{{DType::f32, Code::Float},
                                                                 {DType::f16, Code::Float},
                                                                 {DType::bf16, Code::Bfloat},
                                                                 {DType::e4m3, Code::Float8_E4M3FN},
                                                                 {DType::e5m2, Code::Float8_E5M2},
                                                                 {DType::i32, Code::Int},
                                                                 {DType::i64, Code::Int},
                                                                 {DType::boolean, Code::Bool}}};

DType dtype_of(nb::dlpack::dtype given, const char* name, std::optional<DType> holds) {
  const auto is = [&](Code code, DType size) {
    return given == nb::dlpack::dtype{static_cast<std::uint8_t>(code),
                                      static_cast<std::uint8_t>(8 * size_of(size)), 1};
  };
  if (holds && is(Code::UInt, *holds)) return *holds;
  for (const auto& [dtype, code] : dlpack_codes) {
    if (!is(code, dtype)) continue;
    require(dtype == holds.value_or(dtype), name, " is ", dtype, ", but dtype says ",
            holds.value_or(dtype));
    return dtype;
  }
  require(given.code != static_cast<std::uint8_t>(Code::UInt), name, " is uint", int{given.bits},
          "; only a KvCache takes raw bits, with a dtype of that size to name their format");
  fail(name, " has ", int{given.bits}, "-bit elements of a type that is none of float32, float16, ",
       "bfloat16, float8_e4m3fn, float8_e5m2, int32, int64 and bool");
}

Device device_of(const nb::ndarray<nb::ro>& array, const char* name) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return Device::cpu();
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return Device::cuda(array.device_id());
    default: fail(name, " is neither in host memory nor on a CUDA device");
  }
}

nb::ndarray<nb::ro> import_array(nb::handle source, const char* name, Access access) {
  nb::ndarray<> writable;
  if (access == Access::write && nb::try_cast(source, writable, false) && writable.is_valid()) {
    return nb::ndarray<nb::ro>(writable);
  }
  nb::ndarray<nb::ro> readable;
  if (!nb::try_cast(source, readable, false) || !readable.is_valid()) {
    throw nb::type_error(concat(name, " must be an array that supports DLPack, but this ",
                                nb::inst_name(source).c_str(), " does not")
                             .c_str());
  }
  require(access == Access::read, name, " is read-only");
  return readable;
}

template <class T>
std::vector<std::int32_t> narrow_indices(const T* data, std::int64_t count, std::int64_t stride,
                                         const char* name) {
  std::vector<std::int32_t> indices(count);
  for (std::int64_t i = 0; i < count; ++i) {
    const T value = data[i * stride];
    if (!std::in_range<std::int32_t>(value)) fail(name, " holds ", value, ", which is past int32");
    indices[i] = static_cast<std::int32_t>(value);
  }
  return indices;
}

}  // namespace

BorrowedTensor::BorrowedTensor(nb::handle array, const char* name, Access access,
                               std::optional<DType> holds)
    : array_(import_array(array, name, access)) {
  const auto axes = static_cast<int>(array_.ndim());
  require(axes <= max_rank, name, " has ", axes, " axes, which is too many");
  data = const_cast<void*>(array_.data());
  dtype = dtype_of(array_.dtype(), name, holds);
  device = device_of(array_, name);
  rank = std::max(axes, 1);
  shape[0] = 1;
  for (int axis = 0; axis < axes; ++axis) {
    shape[axis] = static_cast<std::int64_t>(array_.shape(axis));
    strides[axis] = array_.stride(axis);
  }
}

std::vector<std::int32_t> copy_indices(nb::handle values, const char* name) {
  if (nb::ndarray_check(values)) {
    const BorrowedTensor array(values, name, Access::read);
    const bool wide = array.dtype == DType::i64;
    require(array.rank == 1 && (wide || array.dtype == DType::i32) && !array.device.is_cuda(), name,
            " must be int32[n] or int64[n] on cpu, but it is ", array);
    return wide ? narrow_indices(array.as<std::int64_t>(), array.shape[0], array.strides[0], name)
                : narrow_indices(array.as<std::int32_t>(), array.shape[0], array.strides[0], name);
  }
  std::vector<std::int64_t> list;
  if (!nb::try_cast(values, list)) {
    throw nb::type_error(concat(name, " must be a list of ints or an integer array").c_str());
  }
  return narrow_indices(list.data(), std::ssize(list), 1, name);
}

}  // namespace octavo::python
