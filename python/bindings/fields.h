#pragma once

// Structs of options, bound by their fields' names, and the values that Python spells as strings.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <new>
#include <string>
#include <utility>

#include "octavo/error.h"
#include "octavo/tensor.h"

namespace octavo::python {

template <class Struct, class Value>
struct Field {
  const char* name;
  Value Struct::*member;
};

template <class Struct, class Value>
Field<Struct, Value> field(const char* name, Value Struct::*member) {
  return {name, member};
}

/// A class with a read-only attribute and a keyword for each field, whose default is the struct's.
template <class Struct, class... Values>
nanobind::class_<Struct> bind_struct(const nanobind::module_& module, const char* name,
                                     const char* doc, Field<Struct, Values>... fields) {
  const Struct defaults = {};
  const auto construct = [=](Struct* self, Values... values) {
    new (self) Struct{};
    ((self->*fields.member = std::move(values)), ...);
  };
  nanobind::class_<Struct> bound(module, name, doc);
  bound.def("__init__", construct, nanobind::kw_only(),
            (nanobind::arg(fields.name) = Values(defaults.*fields.member))...);
  (bound.def_ro(fields.name, fields.member), ...);
  return bound;
}

}  // namespace octavo::python

namespace nanobind::detail {

/// As `name_of` spells it.
template <>
struct type_caster<octavo::DType> {
  NB_TYPE_CASTER(octavo::DType, const_name("str"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    std::string name;
    if (!try_cast(source, name)) return false;
    try {
      value = octavo::parse_dtype(name);
    } catch (const octavo::InvalidArgument&) {
      return false;
    }
    return true;
  }

  static handle from_cpp(octavo::DType dtype, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return PyUnicode_FromStringAndSize(name_of(dtype).data(), std::ssize(name_of(dtype)));
  }
};

/// "cpu", or "cuda" for the first GPU.
template <>
struct type_caster<octavo::Device> {
  NB_TYPE_CASTER(octavo::Device, const_name("str"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    std::string name;
    if (!try_cast(source, name)) return false;
    value = name == "cuda" ? octavo::Device::cuda() : octavo::Device::cpu();
    return name == "cuda" || name == "cpu";
  }

  static handle from_cpp(octavo::Device device, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return PyUnicode_FromString(device.is_cuda() ? "cuda" : "cpu");
  }
};

}  // namespace nanobind::detail
