octavo_library(attention
  attention.cpp backend.cpp device_batch.cpp validate.cpp reference/backend.cpp)
target_link_libraries(octavo_attention PUBLIC octavo::device PRIVATE OpenMP::OpenMP_CXX)
add_subdirectory(cpu)

if(OCTAVO_WITH_CUDA)
  add_subdirectory(cuda)
else()
  target_sources(octavo_attention PRIVATE cuda/stub.cpp)
endif()
