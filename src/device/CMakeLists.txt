octavo_library(device driver.cpp group.cpp host_frames.cpp rendezvous.cpp staging.cpp)
target_link_libraries(octavo_device PUBLIC octavo::core)
add_subdirectory(cpu)

if(OCTAVO_WITH_CUDA)
  target_sources(octavo_device PRIVATE
    cuda/driver.cpp cuda/nccl.cpp cuda/nccl_group.cpp cuda/one_gpu_group.cu cuda/ordered_sum.cu cuda/packer.cu
    cuda/pages.cpp cuda/runtime.cpp)
  target_link_libraries(octavo_device PUBLIC CUDA::cudart_static PRIVATE ${CMAKE_DL_LIBS})
else()
  target_sources(octavo_device PRIVATE cuda/stub.cpp)
endif()
