octavo_library(model
  cache.cpp checkpoint.cpp config.cpp decoder.cpp kv_bounds.cpp probe.cpp saturation.cpp weights.cpp)
target_link_libraries(octavo_model PUBLIC octavo::ops PRIVATE OpenMP::OpenMP_CXX)
