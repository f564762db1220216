octavo_library(model cache.cpp config.cpp decoder.cpp weights.cpp)
target_link_libraries(octavo_model PUBLIC octavo::ops)
