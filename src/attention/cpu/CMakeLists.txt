target_sources(octavo_attention PRIVATE backend.cpp merge.cpp)
octavo_simd_sources(octavo_attention avx512 append.cpp tile.cpp)
