// octavo._core: the private native half of the Python package.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <cerrno>
#include <filesystem>

#include "device/driver.h"
#include "module.h"
#include "octavo/error.h"

namespace nb = nanobind;

namespace {

/// Every other Octavo error reaches Python as the RuntimeError it derives from.
void translate(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const octavo::InvalidArgument& invalid) {
    PyErr_SetString(PyExc_ValueError, invalid.what());
  } catch (const octavo::OutOfMemory& exhausted) {
    PyErr_SetString(PyExc_MemoryError, exhausted.what());
  } catch (const std::filesystem::filesystem_error& refused) {
    errno = refused.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, refused.path1().c_str());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // a daemon thread or a forked child may hold an engine at exit
  nb::register_exception_translator(translate);
  module.def("version", [] { return OCTAVO_VERSION; });
  module.def("built_with_cuda", &octavo::device::built_with_cuda);
  module.def("cuda_device_count", &octavo::device::cuda_device_count);
  octavo::python::bind_attention(module.def_submodule("attention"));
  octavo::python::bind_bench(module.def_submodule("bench"));
  octavo::python::bind_spec(module.def_submodule("spec"));
  octavo::python::bind_model(module.def_submodule("model"));
  octavo::python::bind_engine(module.def_submodule("engine"));
  octavo::python::bind_grammar(module.def_submodule("grammar"));
}
