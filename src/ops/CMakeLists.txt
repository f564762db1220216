octavo_library(ops narrow.cpp ops.cpp scratch.cpp)
target_link_libraries(octavo_ops PUBLIC octavo::device PRIVATE OpenMP::OpenMP_CXX)
add_subdirectory(cpu)

if(OCTAVO_WITH_CUDA)
  add_subdirectory(cuda)
else()
  target_sources(octavo_ops PRIVATE cuda/stub.cpp)
endif()
