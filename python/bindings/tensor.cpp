#include "tensor.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/check.h"
#include "gil.h"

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

Device device_of(nb::dlpack::device device, const char* name) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return Device::cpu();
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return Device::cuda(device.device_id);
    default: fail(name, " is neither in host memory nor on a CUDA device");
  }
}

TensorView view_of(const nb::dlpack::dltensor& array, const char* name,
                   std::optional<DType> holds) {
  require(array.ndim <= TensorView::max_rank, name, " has ", array.ndim,
          " axes, which is too many");
  TensorView view{.data = static_cast<std::byte*>(array.data) + array.byte_offset,
                  .dtype = dtype_of(array.dtype, name, holds),
                  .device = device_of(array.device, name),
                  .rank = std::max(array.ndim, 1),
                  .shape = {1}};
  std::copy_n(array.shape, array.ndim, view.shape.begin());
  std::copy_n(array.strides, array.ndim, view.strides.begin());
  return view;
}

/// DLPack's table of C functions, as far as it is used here.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_table;
  const void* owning_functions[3];
  int (*describe)(void* array, nb::dlpack::dltensor* out);  ///< may be null
};

/// PyTorch's own exporters, which are several times quicker than its `__dlpack__` method. They
/// are kept for the life of the process.
struct Torch {
  nb::handle tensor_type;
  nb::handle to_dlpack;
  nb::handle lazy_flags;                  ///< unlike `is_neg`, it keeps the GIL
  const ExchangeApi* exchange = nullptr;  ///< null in older versions

  /// Null unless `array` is a PyTorch tensor. The GIL guards what is found.
  static const Torch* of(nb::handle array) {
    static Torch torch;
    if (!torch.tensor_type) torch = find();
    const bool matches =
        torch.tensor_type &&
        PyObject_TypeCheck(array.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr()));
    return matches ? &torch : nullptr;
  }

  /// DLPack would hand over a lazily negated tensor's memory with no word of the sign.
  void require_resolved(nb::handle tensor, const char* name) const {
    require(nb::len(call(lazy_flags, tensor)) == 0, name,
            " is a lazy view whose memory holds other values; call resolve_neg() on it");
  }

  static Torch find() {
    const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!module || !nb::hasattr(module, "to_dlpack")) return {};
    Torch torch{nb::getattr(module, "Tensor").release(), nb::getattr(module, "to_dlpack").release(),
                nb::getattr(module.attr("_C"), "_get_tensor_metadata").release()};
    const nb::object table =
        nb::getattr(torch.tensor_type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api")) {
      const auto* api = static_cast<const ExchangeApi*>(nb::borrow<nb::capsule>(table).data());
      if (api->major_version == 1 && api->describe != nullptr) torch.exchange = api;
    }
    return torch;
  }
};

nb::ndarray<nb::ro> import_array(nb::handle array, const char* name, Access access) {
  const Torch* torch = Torch::of(array);
  if (torch != nullptr) torch->require_resolved(array, name);
  const nb::object source = torch != nullptr ? call(torch->to_dlpack, array) : nb::borrow(array);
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
  const nb::dlpack::dltensor described{.data = const_cast<void*>(array_.data()),
                                       .device = {array_.device_type(), array_.device_id()},
                                       .ndim = static_cast<std::int32_t>(array_.ndim()),
                                       .dtype = array_.dtype(),
                                       .shape = const_cast<std::int64_t*>(array_.shape_ptr()),
                                       .strides = const_cast<std::int64_t*>(array_.stride_ptr())};
  static_cast<TensorView&>(*this) = view_of(described, name, holds);
}

BorrowedTensor BorrowedTensor::for_call(nb::handle array, const char* name, Access access,
                                        std::optional<DType> holds) {
  const Torch* torch = Torch::of(array);
  if (torch == nullptr || torch->exchange == nullptr) return {array, name, access, holds};
  torch->require_resolved(array, name);
  nb::dlpack::dltensor described;
  if (torch->exchange->describe(array.ptr(), &described) != 0) throw nb::python_error();
  BorrowedTensor tensor;
  static_cast<TensorView&>(tensor) = view_of(described, name, holds);
  return tensor;
}

HeldArray::HeldArray(nb::handle array, const char* name, Access access, std::optional<DType> holds)
    : name_(name), access_(access), holds_(holds) {
  if (Torch::of(array) != nullptr) {
    tensor_ = nb::borrow(array);
  } else {
    fixed_ = {array, name, access, holds};
  }
}

TensorView HeldArray::view() const {
  if (!tensor_) return fixed_;
  return BorrowedTensor::for_call(tensor_, name_, access_, holds_);
}

std::vector<std::int32_t> copy_indices(nb::handle values, const char* name) {
  if (nb::ndarray_check(values)) {
    const auto array = BorrowedTensor::for_call(values, name, Access::read);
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
