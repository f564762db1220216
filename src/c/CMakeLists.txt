add_library(octavo_c_calls OBJECT octavo.cpp)
target_compile_definitions(octavo_c_calls PRIVATE OCTAVO_VERSION="${PROJECT_VERSION}")
target_link_libraries(octavo_c_calls PUBLIC octavo::attention)

# liboctavo.so holds the whole attention library, so that its users need no C++ or CUDA toolchain.
add_library(octavo_c SHARED)
add_library(octavo::c ALIAS octavo_c)
set_target_properties(octavo_c PROPERTIES
  EXPORT_NAME c
  OUTPUT_NAME octavo
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_include_directories(octavo_c PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(octavo_c PRIVATE octavo_c_calls)
target_link_options(octavo_c PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
