#pragma once

#include <nanobind/nanobind.h>

namespace octavo::python {

/// Raises KeyboardInterrupt if Ctrl-C has been pressed. Needs the GIL.
inline void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

// Each fills the submodule of octavo._core that has its name.
void bind_attention(nanobind::module_ module);
void bind_bench(nanobind::module_ module);
void bind_engine(nanobind::module_ module);
void bind_grammar(const nanobind::module_& module);
void bind_model(nanobind::module_ module);
void bind_spec(const nanobind::module_& module);

}  // namespace octavo::python
