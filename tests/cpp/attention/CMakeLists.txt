octavo_test(attention
  SOURCES
    problem.cpp resident_batch.cpp conformance.cpp c_api_test.cpp device_plan_test.cpp
    append_test.cpp cascade_test.cpp error_test.cpp fast_math_test.cpp invariance_test.cpp isa_test.cpp mask_test.cpp
    number_test.cpp property_test.cpp ragged_test.cpp sanitize_test.cpp score_test.cpp
    shape_test.cpp state_test.cpp
  LIBRARIES octavo::attention octavo_c_calls OpenMP::OpenMP_CXX)

# The run above takes the machine's widest instruction set; these take the narrower ones.
foreach(isa baseline avx2)
  add_test(NAME attention_${isa} COMMAND test_attention --gtest_filter=*/cpu)
  set_tests_properties(attention_${isa} PROPERTIES
    ENVIRONMENT OCTAVO_CPU_ISA=${isa} SKIP_REGULAR_EXPRESSION "this CPU only goes up to")
endforeach()

# On Hopper, it takes the wgmma kernels; these take those of the other GPUs, large and small.
foreach(isa mma mma-100k)
  add_test(NAME attention_${isa} COMMAND test_attention --gtest_filter=*/cuda)
  set_tests_properties(attention_${isa} PROPERTIES ENVIRONMENT OCTAVO_CUDA_ISA=${isa})
endforeach()
