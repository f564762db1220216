#pragma once

// Once the interpreter is exiting, Python before 3.14 ends any other thread that asks for the GIL,
// by unwinding its stack. Through native frames that aborts the process. Such a thread waits here
// instead, until the process has ended.

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

namespace octavo::python {

/// For `work` that takes the GIL, or that runs Python code, which may hand it over and take it
/// back.
template <class Work>
decltype(auto) surviving_exit(const Work& work) {
  try {
    return work();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

/// Calls Python with no C++ object on the way, whose destructor would run without the GIL.
inline nanobind::object call(nanobind::handle function, nanobind::handle argument) {
  PyObject* result = surviving_exit(
      [&] { return PyObject_CallFunctionObjArgs(function.ptr(), argument.ptr(), nullptr); });
  if (result == nullptr) throw nanobind::python_error();
  return nanobind::steal(result);
}

/// Releases the GIL for a scope. It also serves as a `call_guard`.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    surviving_exit([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

/// Takes the GIL for a scope, inside one that has released it.
class WithGil {
 public:
  WithGil() = default;
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = surviving_exit([] { return PyGILState_Ensure(); });
};

}  // namespace octavo::python
