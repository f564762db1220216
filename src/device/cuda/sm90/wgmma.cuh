#pragma once

// A warpgroup's asynchronous matrix products, 64 rows at a time. A thread holds two rows of the
// result, eight apart, and of each the columns that `accumulator_column` names.

#include "device/cuda/ptx.cuh"
#include "device/cuda/tile_layout.h"

namespace octavo::device::cuda {

/// How `wgmma` is told of a tile in shared memory, which must start on a multiple of 1,024 bytes.
template <class Layout>
class MatrixDescriptor {
 public:
  __device__ __forceinline__ explicit MatrixDescriptor(const void* tile)
      : low_(shared_address(tile) / 16 | (Layout::panel_bytes / 16) << 16) {}

  /// The 32 bytes of every row from `byte` on, for a product that sums along rows.
  __device__ __forceinline__ std::uint64_t columns_from(int byte) const {
    return at(byte / Layout::pitch * Layout::panel_bytes + byte % Layout::pitch);
  }

  /// The 16 rows from `row` on, for a product that sums down columns.
  __device__ __forceinline__ std::uint64_t rows_from(int row) const {
    return at(row * Layout::pitch);
  }

 private:
  __device__ __forceinline__ std::uint64_t at(int offset) const {
    constexpr std::uint64_t swizzle = Layout::pitch == 128 ? 1 : 2;
    constexpr std::uint64_t eight_rows = 8 * Layout::pitch / 16;
    return swizzle << 62 | eight_rows << 32 | (low_ + offset / 16);
  }

  std::uint32_t low_;  ///< the start, and the distance between panels, in units of 16 bytes
};

/// Orders earlier writes to a product's registers before the products that follow.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Stops the compiler from moving the use or the making of these values across this point.
template <int Columns>
__device__ __forceinline__ void pin(float (&values)[2][Columns]) {
#pragma unroll
  for (int i = 0; i < 2 * Columns; ++i) asm volatile("" : "+f"(values[i % 2][i / 2])::"memory");
}

__device__ __forceinline__ void pin(Fragment& fragment) {
#pragma unroll
  for (std::uint32_t& word : fragment.words) asm volatile("" : "+r"(word));
}

/// Waits until at most the `Pending` latest groups of products are unfinished; then `result` is.
template <int Pending, int Columns>
__device__ __forceinline__ void await_products(float (&result)[2][Columns]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  pin(result);
}

// The instruction names each register of its result, so the lists are spelt by macros.
// clang-format off
#define OCTAVO_SUMS_4(d, c) "+f"(d[0][c]), "+f"(d[0][c + 1]), "+f"(d[1][c]), "+f"(d[1][c + 1])
#define OCTAVO_SUMS_8(d, c) OCTAVO_SUMS_4(d, c), OCTAVO_SUMS_4(d, c + 2)
#define OCTAVO_SUMS_16(d, c) OCTAVO_SUMS_8(d, c), OCTAVO_SUMS_8(d, c + 4)
#define OCTAVO_SUMS_32(d, c) OCTAVO_SUMS_16(d, c), OCTAVO_SUMS_16(d, c + 8)
#define OCTAVO_SUMS_48(d, c) OCTAVO_SUMS_32(d, c), OCTAVO_SUMS_16(d, c + 16)
#define OCTAVO_SUMS_64(d, c) OCTAVO_SUMS_32(d, c), OCTAVO_SUMS_32(d, c + 16)
#define OCTAVO_SUMS_128(d, c) OCTAVO_SUMS_64(d, c), OCTAVO_SUMS_64(d, c + 32)
#define OCTAVO_NAMES_4 "%0, %1, %2, %3"
#define OCTAVO_NAMES_8 OCTAVO_NAMES_4 ", %4, %5, %6, %7"
#define OCTAVO_NAMES_16 OCTAVO_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define OCTAVO_NAMES_32 OCTAVO_NAMES_16 ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OCTAVO_NAMES_48 OCTAVO_NAMES_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define OCTAVO_NAMES_64 OCTAVO_NAMES_48 ", " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OCTAVO_NAMES_128 OCTAVO_NAMES_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define OCTAVO_SHARED_SHAPE(shape, sums, inputs)                                                   \
  if constexpr (2 * Columns == sums) {                                                             \
    asm volatile("wgmma.mma_async.sync.aligned." shape " {" OCTAVO_NAMES_##sums "}, " inputs ";"   \
                 : OCTAVO_SUMS_##sums(result, 0) : "l"(a), "l"(b), "n"(int{Add}));                 \
  }

#define OCTAVO_FROM_SHARED(kind, tail)                                                             \
  OCTAVO_SHARED_SHAPE("m64n8" kind, 4, "%4, %5, %6, 1, 1" tail)                                    \
  OCTAVO_SHARED_SHAPE("m64n16" kind, 8, "%8, %9, %10, 1, 1" tail)                                  \
  OCTAVO_SHARED_SHAPE("m64n32" kind, 16, "%16, %17, %18, 1, 1" tail)                               \
  OCTAVO_SHARED_SHAPE("m64n64" kind, 32, "%32, %33, %34, 1, 1" tail)                               \
  OCTAVO_SHARED_SHAPE("m64n128" kind, 64, "%64, %65, %66, 1, 1" tail)                              \
  OCTAVO_SHARED_SHAPE("m64n256" kind, 128, "%128, %129, %130, 1, 1" tail)

#define OCTAVO_FROM_REGISTERS(kind)                                                                \
  if constexpr (Columns == 16) {                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64" kind " {" OCTAVO_NAMES_32 "}, "             \
                 "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"                                          \
                 : OCTAVO_SUMS_32(result, First)                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                            \
  } else {                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128" kind " {" OCTAVO_NAMES_64 "}, "            \
                 "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"                                          \
                 : OCTAVO_SUMS_64(result, First)                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                            \
  }

#define OCTAVO_REGISTER_SHAPE(shape, sums, inputs)                                                 \
  if constexpr (Rows == 2 * sums) {                                                                \
    asm volatile("wgmma.mma_async.sync.aligned." shape " {" OCTAVO_NAMES_##sums "}, " inputs       \
                 ", 1, 1, 1, 0;"                                                                   \
                 : OCTAVO_SUMS_##sums(result, 0)                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                            \
  }

#define OCTAVO_REGISTERS_BY_ROWS(kind)                                                             \
  OCTAVO_REGISTER_SHAPE("m64n8" kind, 4, "{%4, %5, %6, %7}, %8")                                   \
  OCTAVO_REGISTER_SHAPE("m64n16" kind, 8, "{%8, %9, %10, %11}, %12")                               \
  OCTAVO_REGISTER_SHAPE("m64n32" kind, 16, "{%16, %17, %18, %19}, %20")                            \
  OCTAVO_REGISTER_SHAPE("m64n64" kind, 32, "{%32, %33, %34, %35}, %36")                            \
  OCTAVO_REGISTER_SHAPE("m64n96" kind, 48, "{%48, %49, %50, %51}, %52")                            \
  OCTAVO_REGISTER_SHAPE("m64n128" kind, 64, "{%64, %65, %66, %67}, %68")
// clang-format on

/// result (+)= A × Bᵀ over 32 bytes of each row, in e4m3, BF16 or FP16.
template <DType Format, bool Add, int Columns>
__device__ __forceinline__ void multiply_shared(std::uint64_t a, std::uint64_t b,
                                                float (&result)[2][Columns]) {
  static_assert(Columns >= 2 && Columns <= 64 && 64 % Columns == 0);
  if constexpr (Format == DType::e4m3) {
    OCTAVO_FROM_SHARED("k32.f32.e4m3.e4m3", "")
  } else if constexpr (Format == DType::bf16) {
    OCTAVO_FROM_SHARED("k16.f32.bf16.bf16", ", 0, 0")
  } else {
    OCTAVO_FROM_SHARED("k16.f32.f16.f16", ", 0, 0")
  }
}

/// result += A × B over 16 rows of B, for up to 128 of its columns: the thread's from `First` on.
template <DType Math, int First, int Columns>
__device__ __forceinline__ void multiply_registers(const Fragment& a, std::uint64_t b,
                                                   float (&result)[2][Columns]) {
  if constexpr (Math == DType::bf16) {
    OCTAVO_FROM_REGISTERS("k16.f32.bf16.bf16")
  } else {
    OCTAVO_FROM_REGISTERS("k16.f32.f16.f16")
  }
}

/// result += A × Bᵀ over 16 columns of B's first `Rows` rows.
template <DType Math, int Rows, int Columns>
__device__ __forceinline__ void multiply_registers_by_rows(const Fragment& a, std::uint64_t b,
                                                           float (&result)[2][Columns]) {
  static_assert(Rows <= 4 * Columns && (Rows == 8 || Rows == 16 || Rows % 32 == 0) && Rows <= 128);
  if constexpr (Math == DType::bf16) {
    OCTAVO_REGISTERS_BY_ROWS("k16.f32.bf16.bf16")
  } else {
    OCTAVO_REGISTERS_BY_ROWS("k16.f32.f16.f16")
  }
}

/// result (+)= A × Bᵀ in e4m3, over 32 bytes of each of B's 72 or 136 rows.
template <bool Add, int Columns>
__device__ __forceinline__ void multiply_fp8_registers(const Fragment& a, std::uint64_t b,
                                                       float (&result)[2][Columns]) {
  static_assert(Columns == 18 || Columns == 34);
  // clang-format off
  if constexpr (Columns == 18) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n72k32.f32.e4m3.e4m3 "
                 "{" OCTAVO_NAMES_32 ", %32, %33, %34, %35}, {%36, %37, %38, %39}, %40, %41, 1, 1;"
                 : OCTAVO_SUMS_32(result, 0), OCTAVO_SUMS_4(result, 16)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{Add}));
  } else {
    asm volatile("wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 "
                 "{" OCTAVO_NAMES_64 ", %64, %65, %66, %67}, {%68, %69, %70, %71}, %72, %73, 1, 1;"
                 : OCTAVO_SUMS_64(result, 0), OCTAVO_SUMS_4(result, 32)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{Add}));
  }
  // clang-format on
}

#undef OCTAVO_REGISTERS_BY_ROWS
#undef OCTAVO_REGISTER_SHAPE
#undef OCTAVO_FROM_REGISTERS
#undef OCTAVO_FROM_SHARED
#undef OCTAVO_SHARED_SHAPE
#undef OCTAVO_NAMES_128
#undef OCTAVO_NAMES_64
#undef OCTAVO_NAMES_48
#undef OCTAVO_NAMES_32
#undef OCTAVO_NAMES_16
#undef OCTAVO_NAMES_8
#undef OCTAVO_NAMES_4
#undef OCTAVO_SUMS_128
#undef OCTAVO_SUMS_64
#undef OCTAVO_SUMS_48
#undef OCTAVO_SUMS_32
#undef OCTAVO_SUMS_16
#undef OCTAVO_SUMS_8
#undef OCTAVO_SUMS_4

}  // namespace octavo::device::cuda
