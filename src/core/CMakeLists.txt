octavo_library(core aliasing.cpp codec.cpp kv_cache.cpp tensor.cpp)
