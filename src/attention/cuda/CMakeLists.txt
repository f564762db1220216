target_sources(octavo_attention PRIVATE
  append.cu backend.cpp device_planner.cu kernel.cpp merge_states.cu
  sm80/bf16.cu sm80/e4m3.cu sm80/e5m2.cu sm80/f16.cu)

# Rounded as on the host, so that both make the same plan.
set_source_files_properties(device_planner.cu TARGET_DIRECTORY octavo_attention
  PROPERTIES COMPILE_OPTIONS --fmad=false)

# Hopper's own instructions exist on no other architecture, earlier or later.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "90a")
  add_library(octavo_attention_sm90 OBJECT
    sm90/bf16.cu sm90/e4m3.cu sm90/e4m3_fast.cu sm90/e5m2.cu sm90/f16.cu)
  set_target_properties(octavo_attention_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(octavo_attention_sm90 PRIVATE octavo::device)
  target_sources(octavo_attention PRIVATE $<TARGET_OBJECTS:octavo_attention_sm90>)
  target_compile_definitions(octavo_attention PRIVATE OCTAVO_SM90)
endif()
