#pragma once

// Hopper's TMA (tensor memory accelerator), which copies a box of a matrix between global and
// shared memory when one thread asks.

#include <cuda.h>
#include <cudaTypedefs.h>

#include "device/cuda/runtime.h"
#include "device/cuda/sm90/ptx.cuh"

namespace octavo::device::cuda {

/// A matrix as TMA knows it: cut into boxes `box_bytes` wide, which arrive in the
/// order of a `TileLayout`, with zeros for what lies outside. Those come several times slower
/// than elements do. It must be a kernel's `__grid_constant__`.
class TensorMap {
 public:
  static constexpr int box_bytes = 128;

  TensorMap(const TensorView& matrix, int box_rows)
      : bytes_(box_rows * box_bytes), box_width_(box_bytes / size_of(matrix.dtype)) {
    const CUtensorMapDataType type = matrix.dtype == DType::bf16  ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                     : matrix.dtype == DType::f16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                                                  : CU_TENSOR_MAP_DATA_TYPE_UINT8;
    const cuuint64_t shape[] = {cuuint64_t(matrix.shape[1]), cuuint64_t(matrix.shape[0])};
    const cuuint64_t pitch = matrix.strides[0] * size_of(matrix.dtype);
    const cuuint32_t box[] = {cuuint32_t(box_width_), cuuint32_t(box_rows)};
    const cuuint32_t steps[] = {1, 1};
    const CUresult status =
        encoder()(&map_, type, 2, matrix.data, shape, &pitch, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    require<DeviceError>(status == CUDA_SUCCESS, "device: the driver cannot map ", matrix,
                         " (error ", int{status}, ")");
  }

  /// Fetches the map itself, ahead of the first copy.
  __device__ __forceinline__ void prepare() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map_) : "memory");
  }

  /// Starts to copy the `column`-th box of those that begin at `row`. It counts as one arrival at
  /// `barrier`, once it has landed.
  template <Reuse Expected>
  __device__ __forceinline__ void copy(int row, int column, void* target,
                                       PhaseBarrier& barrier) const {
    std::uint64_t policy;
    if constexpr (Expected == Reuse::likely) {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    } else {
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    }
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%2], [%3, {%4, %5}], [%0], %6;" ::"r"(barrier.address()),
        "r"(bytes_), "r"(shared_address(target)), "l"(&map_), "r"(column * box_width_), "r"(row),
        "l"(policy)
        : "memory");
  }

  /// The same, to this place in both blocks of a cluster. The other block must send a box too, and
  /// this counts as one arrival at `barrier` once both have landed.
  __device__ __forceinline__ void copy_to_pair(int row, int column, void* target,
                                               PhaseBarrier& barrier) const {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%2], [%3, {%4, %5}], [%0], %6;" ::"r"(barrier.address()),
        "r"(2 * bytes_), "r"(shared_address(target)), "l"(&map_), "r"(column * box_width_),
        "r"(row), "h"(std::uint16_t{0b11})
        : "memory");
  }

  /// Brings such a box into L2.
  __device__ __forceinline__ void prefetch(int row, int column) const {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map_),
                 "r"(column * box_width_), "r"(row));
  }

  /// Starts to write a box, leaving out what lies outside.
  __device__ __forceinline__ void store(int row, int column, const void* source) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
        "cp.async.bulk.commit_group;" ::"l"(&map_),
        "r"(column * box_width_), "r"(row), "r"(shared_address(source))
        : "memory");
  }

  /// The same, but L2 adds the box to the 16-bit elements that are there.
  __device__ __forceinline__ void add(int row, int column, const void* source) const {
    asm volatile(
        "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];\n"
        "cp.async.bulk.commit_group;" ::"l"(&map_),
        "r"(column * box_width_), "r"(row), "r"(shared_address(source))
        : "memory");
  }

  /// Waits until this thread's stores have read their sources.
  __device__ __forceinline__ static void await_sources() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }

  /// Waits until they are done.
  __device__ __forceinline__ static void await_stores() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }

 private:
  /// By way of the runtime, so that nothing links to the driver.
  static PFN_cuTensorMapEncodeTiled_v12000 encoder() {
    static void* const entry = [] {
      constexpr const char* name = "cuTensorMapEncodeTiled";
      void* found = nullptr;
#if CUDART_VERSION >= 12050
      check(cudaGetDriverEntryPointByVersion(name, &found, 12000, 0), name);
#else
      check(cudaGetDriverEntryPoint(name, &found, 0), name);
#endif
      require<DeviceError>(found != nullptr, "device: the driver has no ", name);
      return found;
    }();
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(entry);
  }

  CUtensorMap map_;
  int bytes_;
  int box_width_;  ///< in elements
};

/// Starts to copy a run of bytes. Its length and both addresses are multiples of 16. It counts as
/// one arrival at `barrier`, once it has landed.
__device__ __forceinline__ void copy_bulk(void* target, const void* source, int bytes,
                                          PhaseBarrier& barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%2], [%3], %1, [%0];" ::
          "r"(barrier.address()),
      "r"(bytes), "r"(shared_address(target)), "l"(source)
      : "memory");
}

/// Brings such a run into L2.
__device__ __forceinline__ void prefetch_bulk(const void* source, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

}  // namespace octavo::device::cuda
