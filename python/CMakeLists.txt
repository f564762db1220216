# A wheel built with Python 3.12 or later uses the stable ABI: only then is SABIModule asked for.
find_package(Python 3.10 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS
  bindings/attention.cpp
  bindings/bench.cpp
  bindings/engine.cpp
  bindings/grammar.cpp
  bindings/model.cpp
  bindings/module.cpp
  bindings/spec.cpp
  bindings/tensor.cpp
)
target_link_libraries(_core PRIVATE octavo::attention octavo::engine octavo::measure)
target_compile_definitions(_core PRIVATE OCTAVO_VERSION="${PROJECT_VERSION}")

if(SKBUILD)
  install(TARGETS _core DESTINATION octavo)
else()
  # A development build puts the module beside the package's sources.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/octavo)
endif()
