octavo_library(core codec.cpp kv_cache.cpp tensor.cpp)
