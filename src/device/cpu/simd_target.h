#pragma once

// A kernel source is compiled once for each instruction set, with OCTAVO_ISA naming the set (see
// octavo_simd_sources in CMakeLists.txt) and with no -m flag. Only what stands between
// OCTAVO_SIMD_BEGIN and OCTAVO_SIMD_END may use wider instructions, and that lies in a namespace
// named after the set. An inline function or template from any other header is therefore baseline
// code in every object file, whichever copy the linker keeps.
//
// For the same reason, vectors must not be passed to lambdas or to templates from outside.

#include "device/cpu/isa.h"

#define OCTAVO_PRAGMA(text) _Pragma(#text)

#if OCTAVO_ISA_LEVEL == 0
#define OCTAVO_PUSH_TARGET(features)
#define OCTAVO_POP_TARGET
#elif defined(__clang__)
#define OCTAVO_PUSH_TARGET(features) \
  OCTAVO_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define OCTAVO_POP_TARGET OCTAVO_PRAGMA(clang attribute pop)
#else
#define OCTAVO_PUSH_TARGET(features) \
  OCTAVO_PRAGMA(GCC push_options) OCTAVO_PRAGMA(GCC target(features))
#define OCTAVO_POP_TARGET OCTAVO_PRAGMA(GCC pop_options)
#endif

#define OCTAVO_HAS_AVX2 (OCTAVO_ISA_LEVEL >= 1)
#define OCTAVO_HAS_AVX512 (OCTAVO_ISA_LEVEL >= 2)
#define OCTAVO_HAS_BF16_DOT (OCTAVO_ISA_LEVEL >= 3)

#if OCTAVO_HAS_BF16_DOT
#define OCTAVO_TARGET \
  OCTAVO_PUSH_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")
#elif OCTAVO_HAS_AVX512
#define OCTAVO_TARGET OCTAVO_PUSH_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#else
#define OCTAVO_TARGET OCTAVO_PUSH_TARGET("avx2,fma,f16c")
#endif

#define OCTAVO_SIMD_BEGIN OCTAVO_TARGET inline namespace OCTAVO_ISA {
#define OCTAVO_SIMD_END \
  }                     \
  OCTAVO_POP_TARGET

/// Makes `table` what `device::kernels_for<Table>` finds for this set. Goes outside all namespaces.
#define OCTAVO_EXPORT_KERNELS(Table, table)    \
  namespace octavo::device {                   \
  template <>                                  \
  Table compiled_kernels<Table, simd::isa>() { \
    return table;                              \
  }                                            \
  }

/// Unrolls a short loop of known length, so that the arrays it indexes can live in registers.
#define OCTAVO_UNROLL OCTAVO_PRAGMA(GCC unroll 16)

#if OCTAVO_HAS_AVX2
// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace octavo::simd {

/// The set that this compilation is for.
constexpr device::Isa isa = device::Isa::OCTAVO_ISA;
static_assert(static_cast<int>(isa) == OCTAVO_ISA_LEVEL);

}  // namespace octavo::simd
