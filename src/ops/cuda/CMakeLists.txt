target_sources(octavo_ops PRIVATE
  compare.cu cublaslt.cpp gemms.cpp matrix.cpp matrix_maker.cpp norm.cu ops.cpp plain_rows.cu
  rope.cu route.cu router_logits.cu rows.cu sample.cu sandwich_norm.cu seats.cu
  delta/prepare.cu delta/recur.cu delta/rule.cpp delta/scan.cu
  packed/columns.cpp packed/gemms.cpp packed/matrix.cpp packed/mma_bf16.cu packed/mma_f16.cu
  packed/pack.cu packed/passes.cu)
target_link_libraries(octavo_ops PRIVATE ${CMAKE_DL_LIBS})

if(CMAKE_CUDA_ARCHITECTURES MATCHES "90a")
  add_library(octavo_ops_sm90 OBJECT
    sm90/forecast_and_route.cu sm90/lone_experts.cu sm90/norm_and_route.cu sm90/streamed_gemm.cu
    sm90/tiled_gemm.cu packed/wgmma_bf16.cu packed/wgmma_f16.cu)
  set_target_properties(octavo_ops_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(octavo_ops_sm90 PRIVATE octavo::device)
  target_sources(octavo_ops PRIVATE
    sm90/gemms.cpp sm90/invariant_gemms.cpp $<TARGET_OBJECTS:octavo_ops_sm90>)
else()
  target_sources(octavo_ops PRIVATE sm90/stub.cpp)
endif()
