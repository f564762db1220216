target_sources(octavo_ops PRIVATE
  compare.cu cublaslt.cpp matrix.cpp ops.cpp rope.cu rows.cu sample.cu widened_product.cu)
target_link_libraries(octavo_ops PRIVATE ${CMAKE_DL_LIBS})
