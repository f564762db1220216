target_sources(octavo_ops PRIVATE ops.cpp packed_matrix.cpp)
octavo_simd_sources(octavo_ops avx512 rows.cpp sampler.cpp)
octavo_simd_sources(octavo_ops avx512_bf16 linear.cpp)
