#pragma once

// What becomes of the tiled GEMM's sums.

#include "device/cuda/sm90/tensor_map.cuh"
#include "device/cuda/tile_layout.h"
#include "ops/cuda/activation.cuh"
#include "ops/cuda/block.cuh"
#include "ops/cuda/sm90/tiled_gemm.h"

namespace octavo::ops::cuda::sm90 {

constexpr int warp_tokens = 16;
constexpr int half_columns = Tiles::size / 2;
constexpr int held = half_columns / 4;  ///< sums of a token and a half in each thread

/// [a thread's two tokens][the first half's sums, and then the second's]
using Sums = float[2][2 * held];
using HalfOfOutput = TileLayout<warp_tokens, 2 * half_columns>;

/// The scales of a thread's two tokens, and of a tile's rows of weights. Those are dealt among the
/// warp's lanes in pairs, so that they can wait in registers while the tile is multiplied.
struct RowScales {
  static constexpr int pairs = Tiles::size / 2 / warp_size;

  template <int Half>
  __device__ __forceinline__ void apply(float factor, Sums& sums) const {
#pragma unroll
    for (int i = Half * held; i < (Half + 1) * held; ++i) {
      const float2 pair = rows[accumulator_column(0, i) / 2 / warp_size];
      const int holder = accumulator_column(0, i) / 2 % warp_size + lane_index() % 4;
      const float scale = __shfl_sync(all_lanes, i % 2 == 0 ? pair.x : pair.y, holder);
#pragma unroll
      for (int r = 0; r < 2; ++r) sums[r][i] = sums[r][i] * (tokens[r] * factor) * scale;
    }
  }

  float tokens[2];
  float2 rows[pairs];
};

/// Leaves the results in the first half of the sums.
template <Activation Kind>
__device__ __forceinline__ void apply_gate(Sums& sums) {
#pragma unroll
  for (int i = 0; i < 2 * held; ++i) {
    sums[i % 2][i / 2] = sums[i % 2][held + i / 2] * activate_roughly<Kind>(sums[i % 2][i / 2]);
  }
}

/// Writes a warp's tokens by way of its own part of shared memory, half a tile at a time.
class WarpWriter {
 public:
  __device__ __forceinline__ WarpWriter(const TensorMap& map, const TiledEpilogue& epilogue,
                                        std::byte* buffer)
      : map_(map), epilogue_(epilogue), buffer_(buffer) {}

  template <DType Type, int Half>
  __device__ __forceinline__ void write(int token, int column, const Sums& sums) const {
    const auto packed = [&](int r, int i) {
      return pack_pair(Type, sums[r][Half * held + i], sums[r][Half * held + i + 1]);
    };
    open();
#pragma unroll
    for (int i = 0; i < held; i += 4) {
      store_four_matrices(shared_address(buffer_) +
                              HalfOfOutput::offset(lane_index() % 16, i / 2 + lane_index() / 16),
                          {{packed(0, i), packed(1, i), packed(0, i + 2), packed(1, i + 2)}});
    }
    send<2>(token, column);
  }

  /// The first half as e4m3. It is one group of columns, so four lanes know a token's scale.
  __device__ __forceinline__ void write_codes(int token, int column, const Sums& sums) const {
    static_assert(half_columns == group_columns);
    const Operand& out = epilogue_.out;
    open();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = 8 * r + lane_index() / 4;
      float scale = out.format.fixed_scale;
      if (out.format.rounding == Rounding::per_group) {
        float peak = 0;
#pragma unroll
        for (int i = 0; i < held; ++i) peak = fmaxf(peak, fabsf(sums[r][i]));
        scale = scale_for_peak(reduce_lanes(peak, Max{}, 4));
        if (lane_index() % 4 == 0 && token + row < out.rows()) {
          out.scales[column / group_columns * out.scale_stride() + token + row] = scale;
        }
      }
      const float inverse = __frcp_rn(scale);
#pragma unroll
      for (int i = 0; i < held; i += 2) {
        const int byte = accumulator_column(lane_index(), i);
        *reinterpret_cast<std::uint16_t*>(buffer_ + HalfOfOutput::offset(row, i / 4) +
                                          byte % unit_bytes) =
            __nv_cvt_float2_to_fp8x2({sums[r][i] * inverse, sums[r][i + 1] * inverse},
                                     __NV_SATFINITE, __NV_E4M3);
      }
    }
    send<1>(token, column);
  }

  __device__ __forceinline__ void finish() const {
    if (lane_index() == 0) TensorMap::await_stores();
  }

 private:
  __device__ __forceinline__ void open() const {
    if (lane_index() == 0) TensorMap::await_sources();
    __syncwarp();  // the previous half has left the buffer
  }

  template <int ElementBytes>
  __device__ __forceinline__ void send(int token, int column) const {
    constexpr int box_columns = TensorMap::box_bytes / ElementBytes;
    publish_to_tensor_cores();
    __syncwarp();  // this half is in the buffer
    if (lane_index() != 0) return;
    for (int panel = 0; panel < half_columns / box_columns; ++panel) {
      const int box = column / box_columns + panel;
      const std::byte* source = buffer_ + panel * HalfOfOutput::panel_bytes;
      epilogue_.kind == EpilogueKind::add ? map_.add(token, box, source)
                                          : map_.store(token, box, source);
    }
  }

  const TensorMap& map_;
  const TiledEpilogue& epilogue_;
  std::byte* buffer_;
};

}  // namespace octavo::ops::cuda::sm90
