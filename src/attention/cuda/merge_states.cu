// Merges the states of separate runs by their LSE.

#include <cfloat>

#include "attention/backend.h"
#include "attention/cuda/params.h"
#include "device/cuda/elements.cuh"
#include "device/cuda/runtime.h"

namespace octavo::attention::cuda {
namespace {

struct StateRows {
  Rows out;
  Rows lse;  ///< the merged state's data may be null

  static StateRows of(const State& state) {
    require_aligned("attention.merge", "out", state.out);
    return {Rows::of(state.out), state.lse ? Rows::of(state.lse) : Rows{}};
  }

  __device__ float& lse_at(int token, int head) const {
    return static_cast<float*>(lse.data)[lse.offset(token, head)];
  }
};

struct MergeParams {
  StateRows parts[max_merged_states];
  StateRows merged;
  int count;
  int heads;
  int head_dim;
  DType dtype;
};

constexpr int warps = 4;
static_assert(max_merged_states <= warp_size);

/// The grid is (tokens, groups of heads), with a warp for each row. Lane i weighs part i, and then
/// each lane sums eight channels.
__global__ void __launch_bounds__(warps* warp_size)
    merge_kernel(const __grid_constant__ MergeParams p) {
  const int token = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y * warps + threadIdx.y);
  const int lane = static_cast<int>(threadIdx.x);
  if (head >= p.heads) return;

  const float lse = lane < p.count ? p.parts[lane].lse_at(token, head) : -INFINITY;
  float largest = fmaxf(lse, -FLT_MAX);
  for (int d = 1; d < warp_size; d *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(all_lanes, largest, d));
  const float weight = expf(lse - largest);
  float total = weight;
  for (int d = 1; d < warp_size; d *= 2) total += __shfl_xor_sync(all_lanes, total, d);
  const float own_share = lse == -INFINITY ? 0 : weight / total;

  for (int first = 0; first < p.head_dim; first += warp_size * Octet::size) {
    const int channel = first + lane * Octet::size;
    Octet sum{};
    for (int part = 0; part < p.count; ++part) {
      const float share = __shfl_sync(all_lanes, own_share, part);
      if (share == 0 || channel >= p.head_dim) continue;
      const Rows& out = p.parts[part].out;
      const Octet values = Octet::load(out.data, p.dtype, out.offset(token, head) + channel);
      for (int i = 0; i < Octet::size; ++i) sum[i] += share * values[i];
    }
    const Rows& out = p.merged.out;
    if (channel < p.head_dim) sum.store(out.data, p.dtype, out.offset(token, head) + channel);
  }
  if (lane == 0 && p.merged.lse.data != nullptr)
    p.merged.lse_at(token, head) = largest + logf(total);
}

}  // namespace

void merge(const Merge& merge, Stream stream) {
  const TensorView& out = merge.merged.out;
  require(out.dtype != DType::f32 && out.shape[2] % Octet::size == 0, "attention.merge: a GPU ",
          "takes bfloat16 or float16, and a head_dim that is a multiple of 8, but out is ", out);
  MergeParams params{.parts = {},
                     .merged = StateRows::of(merge.merged),
                     .count = 0,
                     .heads = static_cast<int>(out.shape[1]),
                     .head_dim = static_cast<int>(out.shape[2]),
                     .dtype = out.dtype};
  for (const State& part : merge.parts) params.parts[params.count++] = StateRows::of(part);
  const device::cuda::DeviceScope scope(out.device.index);
  const dim3 grid(static_cast<unsigned>(out.shape[0]), ceil_div(params.heads, warps));
  merge_kernel<<<grid, dim3(warp_size, warps), 0, device::cuda::native(stream)>>>(params);
  device::cuda::check(cudaGetLastError(), "attention.merge");
}

}  // namespace octavo::attention::cuda
