target_sources(octavo_device PRIVATE
  cache_write.cpp driver.cpp group.cpp isa.cpp packer.cpp threads.cpp)
target_link_libraries(octavo_device PRIVATE OpenMP::OpenMP_CXX)

# octavo_simd_sources(TARGET WIDEST SOURCES...) compiles kernel sources into TARGET, once for each
# instruction set up to WIDEST. They get no -m flags: simd_target.h says why.
function(octavo_simd_sources target widest)
  include(CheckCXXSymbolExists)
  check_cxx_symbol_exists(__x86_64__ "" OCTAVO_X86_64)
  set(level 0)
  foreach(isa baseline avx2 avx512 avx512_bf16)
    set(objects ${target}_${isa})
    if(NOT TARGET ${objects})
      add_library(${objects} OBJECT)
      target_link_libraries(${objects} PRIVATE octavo::core)
      target_compile_definitions(${objects} PRIVATE OCTAVO_ISA=${isa} OCTAVO_ISA_LEVEL=${level})
      target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
    endif()
    target_sources(${objects} PRIVATE ${ARGN})
    if(isa STREQUAL widest OR NOT OCTAVO_X86_64)
      break()
    endif()
    math(EXPR level "${level} + 1")
  endforeach()
endfunction()

octavo_simd_sources(octavo_device avx512 cache_slot.cpp)
