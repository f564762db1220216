# Finds the compilers and sets the flags that every Octavo target shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

set(OCTAVO_WITH_CUDA ${OCTAVO_CUDA})
if(OCTAVO_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(OCTAVO_WITH_CUDA ON)
  else()
    set(OCTAVO_WITH_CUDA OFF)
    message(WARNING "nvcc was not found: Octavo is built with the CPU back end only")
  endif()
endif()

if(OCTAVO_WITH_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # The PTX lets the driver compile the kernels for GPUs newer than these.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89 90a-real)
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 12.4 REQUIRED)  # older ones lack FP8 instructions for Ada
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know nvcc's flag for C++20
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  message(STATUS "Octavo: CUDA ${CUDAToolkit_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")
  # Both kinds of Ampere have the same PTX, which takes half of the time, so it is made once.
  if("80-real" IN_LIST CMAKE_CUDA_ARCHITECTURES AND "86-real" IN_LIST CMAKE_CUDA_ARCHITECTURES)
    list(REMOVE_ITEM CMAKE_CUDA_ARCHITECTURES 86-real)
    set(OCTAVO_SM86_FLAG "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_80,code=sm_86>")
  endif()
endif()

# GCC otherwise fuses a loop's tail and not its body, and a row's bits would depend on the batch.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>")
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall,-Wextra>")
if(OCTAVO_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>")
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xcompiler=-Werror>")
endif()

# octavo_library(NAME SOURCES...) makes the static library octavo_NAME, alias octavo::NAME.
function(octavo_library name)
  add_library(octavo_${name} STATIC ${ARGN})
  add_library(octavo::${name} ALIAS octavo_${name})
  set_target_properties(octavo_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(octavo_${name} PUBLIC cxx_std_20)
  target_compile_options(octavo_${name} PRIVATE ${OCTAVO_SM86_FLAG})
  target_include_directories(octavo_${name} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>
    $<INSTALL_INTERFACE:include>)
endfunction()
