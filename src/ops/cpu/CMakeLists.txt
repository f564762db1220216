target_sources(octavo_ops PRIVATE
  comparison.cpp delta.cpp experts.cpp gemm.cpp matrix_maker.cpp narrow_matrix.cpp ops.cpp
  packed_matrix.cpp panel_matrix.cpp router.cpp)
octavo_simd_sources(octavo_ops avx512 delta_kernels.cpp rows.cpp sampler.cpp)
octavo_simd_sources(octavo_ops avx512_bf16 linear.cpp narrow_linear.cpp)
