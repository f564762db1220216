target_sources(octavo_ops PRIVATE cublaslt.cpp ops.cpp rope.cu rows.cu sample.cu)
target_link_libraries(octavo_ops PRIVATE ${CMAKE_DL_LIBS})
