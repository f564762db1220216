octavo_library(measure attention_inputs.cpp measure_attention.cpp)
target_link_libraries(octavo_measure PUBLIC octavo::attention PRIVATE OpenMP::OpenMP_CXX)
