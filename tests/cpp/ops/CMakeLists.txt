octavo_test(ops
  SOURCES
    decoded.cpp experts_checks.cpp fixture.cpp gemm_checks.cpp mismatches.cpp routing_checks.cpp
    weights.cpp
    attention_bits_test.cpp block_fp8_test.cpp compare_test.cpp cpu_test.cpp epilogue_test.cpp
    experts_test.cpp fp8_test.cpp hopper_tiles_test.cpp lone_experts_test.cpp matrix_test.cpp
    narrow_test.cpp packed_layout_test.cpp results_test.cpp rope_test.cpp routing_test.cpp rows_test.cpp sampling_test.cpp
    delta_test.cpp gate_test.cpp ngram_test.cpp invariance_test.cpp rope_options_test.cpp threads_test.cpp
  LIBRARIES octavo::attention octavo::ops OpenMP::OpenMP_CXX)

# The run above takes the machine's widest instruction set; these take the narrower ones.
foreach(isa baseline avx2 avx512)
  add_test(NAME ops_${isa} COMMAND test_ops --gtest_filter=*/cpu_*-*/HugeStacks.*)
  set_tests_properties(ops_${isa} PROPERTIES
    ENVIRONMENT OCTAVO_CPU_ISA=${isa} SKIP_REGULAR_EXPRESSION "this CPU only goes up to")
endforeach()
