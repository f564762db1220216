target_sources(octavo_attention PRIVATE backend.cpp merge.cpp)
octavo_simd_sources(octavo_attention avx512 tile.cpp)
