#pragma once

#include <nanobind/nanobind.h>

namespace octavo::python {

// Each fills the submodule of octavo._core that has its name.
void bind_attention(nanobind::module_ module);
void bind_bench(nanobind::module_ module);
void bind_engine(nanobind::module_ module);
void bind_grammar(const nanobind::module_& module);

}  // namespace octavo::python
