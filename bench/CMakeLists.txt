octavo_library(bench attention_inputs.cpp measure_attention.cpp)
target_include_directories(octavo_bench PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(octavo_bench PUBLIC octavo::attention PRIVATE OpenMP::OpenMP_CXX)
