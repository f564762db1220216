// The norm and the routing of a lone token, for `run_lone_experts`. Every block of one cluster
// norms the token, and sends the logits of its share of the experts to the first, which chooses.
//
// The kernel starts while the mixer still runs, and first routes the residual stream as it stands.
// That mostly gives the experts that the token will take, and they become the forecast. It also
// rehearses the code, which a multiprocessor would otherwise have to fetch while the step waits.

#include <cooperative_groups.h>

#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/sm90/cluster.cuh"
#include "ops/cuda/lone_experts.h"
#include "ops/cuda/quick_norm.cuh"
#include "ops/cuda/router.cuh"
#include "ops/cuda/sm90/quad.cuh"
#include "ops/cuda/votes.cuh"

namespace octavo::ops::cuda {
namespace {

constexpr int max_blocks = 8;
constexpr int warps = quick_norm_warps;
constexpr int rounds = 2;  ///< the forecast's, and the real one
// A warp takes one group of columns, with a thread for each quad.
static_assert(warp_columns == group_columns && warps == Teams::max_steps);

struct Params {
  Route route;
  const uint4* router;
  int width;
};

/// The runs of `block_experts` that a block takes at once. Up to `many_experts`, its registers then
/// hold all its share of the router before it waits.
template <int Experts>
constexpr int runs = Experts == many_experts ? 2 : 1;
static_assert(many_experts <= max_blocks * runs<many_experts> * block_experts);

template <int Experts>
struct Shared {
  WarpValues squares;
  alignas(16) uint2 token[warps][warp_size];  ///< normed
  /// Of the logits, padded against bank conflicts.
  float parts[runs<Experts> * block_experts][warps + 4];
  // The first block alone uses these.
  float logits[rounds][Experts];
  Inbox inboxes[rounds];
  int chosen[2][max_top_k];  ///< by each of the two warps that choose
};

/// A thread's quad of the norm.
template <DType Type>
class QuadNorm {
 public:
  __device__ __forceinline__ QuadNorm(const Norm& norm, int width)
      : norm_(norm), quads_(width / Quad::size), exists_(static_cast<int>(threadIdx.x) < quads_) {
    gains_ = bits_as<Quad>(load<float4>(norm.gains.data, exists_));
  }

  __device__ __forceinline__ bool exists() const { return exists_; }

  /// For the whole block. Unless it `adds`, the update is read but left out, and need not be ready.
  __device__ __forceinline__ uint2 compute(WarpValues& squares, bool adds) {
    const Result& update = norm_.update;
    const uint2 residual = load<uint2>(norm_.residual.data, exists_);
    const uint2 elements = load<uint2>(
        update.elements.data, exists_ && update.elements.data != nullptr && update.splits == 0);
    float4 partials[Result::max_splits];
#pragma unroll
    for (int i = 0; i < Result::max_splits; ++i)
      partials[i] =
          load<float4>(update.partials + i * quads_ * Quad::size, exists_ && i < update.splits);

    Quad x = Quad::unpack(Type, residual);
    Quad addend = Quad::unpack(Type, elements);
#pragma unroll
    for (int i = 0; i < Quad::size; ++i) {
#pragma unroll
      for (const float4& partial : partials) addend[i] += bits_as<Quad>(partial)[i];
      if (adds) x[i] = fmaf(norm_.factor, addend[i], x[i]);
    }
    sum_ = x.pack(Type);
    x = Quad::unpack(Type, sum_);
    squares.put(own_warp(), fmaf(x[0], x[0], x[1] * x[1]) + fmaf(x[2], x[2], x[3] * x[3]), Sum{});
    __syncthreads();  // every warp's squares are written
    const float scale = rsqrtf(fmaf(squares.total(Sum{}), inverse_width_, norm_.epsilon));
#pragma unroll
    for (int i = 0; i < Quad::size; ++i) x[i] *= scale * gains_[i];
    return x.pack(Type);
  }

  __device__ __forceinline__ void store_residual() const {
    static_cast<uint2*>(norm_.residual.data)[threadIdx.x] = sum_;
  }

 private:
  template <class T>
  __device__ __forceinline__ static T load(const void* row, bool exists) {
    return exists ? __ldcg(static_cast<const T*>(row) + threadIdx.x) : T{};
  }

  const Norm& norm_;
  const int quads_;
  const bool exists_;
  const float inverse_width_ = 1 / static_cast<float>(quads_ * Quad::size);
  Quad gains_ = {};
  uint2 sum_;
};

/// A warp's weights: its columns of some runs of experts from `first` on. Past the router's edges
/// it repeats the last ones, and `send_logits` drops their sums.
template <int Runs>
struct RouterPart {
  __device__ __forceinline__ RouterPart(const Params& p, int first) {
    const int column = min(own_warp() * warp_columns, p.width - warp_columns);
#pragma unroll
    for (int half = 0; half < 2 * Runs; ++half) {
      const int expert = min(first + 8 * half + lane_index() / 4, p.route.experts - 1);
      halves[half] = RowPart::at(p.router + (expert * p.width + column) / Octet::size);
    }
  }

  RowPart halves[2 * Runs];
};

/// For the whole block, with its first weights. Each warp has written its columns of the token.
template <DType Type, int Experts>
__device__ __forceinline__ void send_logits(const Params& p, RouterPart<runs<Experts>> weights,
                                            int round, Shared<Experts>& shared) {
  const auto token = RowPart::at(reinterpret_cast<const uint4*>(shared.token[own_warp()]));
  constexpr int at_once = runs<Experts> * block_experts;
  for (int first = blockIdx.x * at_once;;) {
#pragma unroll
    for (int run = 0; run < runs<Experts>; ++run) {
      float sums[4] = {};
      add_products<Type>(weights.halves[2 * run], weights.halves[2 * run + 1], token, sums);
      if (lane_index() % 4 < 2) {
        const float sum = lane_index() % 2 == 0 ? sums[0] : sums[2];
        shared.parts[run * block_experts + lane_index() % 2 * 8 + lane_index() / 4][own_warp()] =
            own_warp() * warp_columns < p.width ? sum : 0;
      }
    }
    __syncthreads();  // every warp's part is written
    if (const int expert = first + threadIdx.x; threadIdx.x < at_once && expert < p.route.experts) {
      const float logit =
          reinterpret_cast<const WarpValues*>(shared.parts[threadIdx.x])->total(Sum{});
      shared.inboxes[round].send(0, &shared.logits[round][expert], logit);
    }
    first += max_blocks * at_once;
    if (Experts <= many_experts || first >= p.route.experts) return;
    weights = RouterPart<runs<Experts>>(p, first);
    __syncthreads();  // the parts have been read
  }
}

/// For each warp that has columns, in all blocks but the first. They take the groups in turn.
template <DType Type>
__device__ __forceinline__ void store_sorted(const Params& p, uint2 x) {
  const Operand& sorted = p.route.sorted;
  const auto [codes, scale] = Quad::unpack(Type, x).round_group();
#pragma unroll 1
  for (int group = blockIdx.x - 1; group < p.route.rule.top_k; group += gridDim.x - 1) {
    const int row = group * row_multiple;
    static_cast<std::uint32_t*>(sorted.elements.data)[row * p.width / Quad::size + threadIdx.x] =
        codes;
    if (lane_index() == 0) sorted.scales[own_warp() * sorted.scale_stride() + row] = scale;
  }
}

/// For a warp whose lanes have the choices, and what was forecast for each group. An expert that
/// was forecast gets that group, and the others get those that are left. Every group's row is the
/// same token, so this changes no result.
__device__ __forceinline__ int group_for(int expert, int forecast) {
  int group = -1;
#pragma unroll
  for (int j = 0; j < max_top_k; ++j) {
    if (__shfl_sync(all_lanes, forecast, j) == expert && expert >= 0) group = j;
  }
  unsigned taken = __reduce_or_sync(all_lanes, group < 0 ? 0 : 1U << group);
  for (unsigned left = __ballot_sync(all_lanes, expert >= 0 && group < 0); left != 0;
       left &= left - 1, taken |= taken + 1) {
    if (lane_index() == __ffs(left) - 1) group = __ffs(~taken) - 1;
  }
  return group;
}

/// For the same warp. A padding token has no groups.
__device__ __forceinline__ void publish_groups(const Route& p, bool is_routed, int expert,
                                               int group) {
  const int row = group * row_multiple;
  if (lane_index() < p.rule.top_k) p.rows[lane_index()] = is_routed ? row : -1;
  if (group >= 0) p.groups[group] = {expert, row, 1};
  const int groups = is_routed ? p.rule.top_k : 0;
  if (lane_index() == 0) *p.group_count = groups;
  count_reached(p.tokens, groups);
}

/// For all blocks but the first, which is busy choosing.
__device__ __forceinline__ void clear_sums(const Handover& handover) {
  constexpr std::uint32_t blank = Handover::blank;
#pragma unroll 1
  for (int i = (blockIdx.x - 1) * blockDim.x + threadIdx.x; i < handover.size / 4;
       i += (gridDim.x - 1) * blockDim.x) {
    reinterpret_cast<uint4*>(handover.sums)[i] = {blank, blank, blank, blank};
  }
}

template <DType Type, int Experts>
__global__ void __launch_bounds__(quick_norm_threads, 1)
    forecast_and_route_kernel(const __grid_constant__ Params p) {
  __shared__ Shared<Experts> shared;
  release_next_kernel();
  const Route& route = p.route;
  if (threadIdx.x < rounds) shared.inboxes[threadIdx.x].initialise();
  cooperative_groups::this_cluster().sync();  // the inboxes exist
  if (blockIdx.x == 0 && threadIdx.x < rounds)
    shared.inboxes[threadIdx.x].expect(route.experts * sizeof(float));
  QuadNorm<Type> norm(route.tokens.norm, p.width);
  Chooser<Experts / warp_size> chooser(route);
  const bool is_routed = is_present(route.tokens, 0);
  const int role = blockIdx.x == 0 ? warps - 1 - own_warp() : warps;  // 0: groups, 1: weights
  // Partial sums come straight from the mixer's GEMM. Any other update, such as a sum over ranks,
  // may come from a kernel that lets nothing start early.
  const bool has_time = route.tokens.norm.update.splits > 0;
  int forecast = Handover::none;
  uint2 x;

#pragma unroll 1
  for (int round = has_time ? 0 : 1; round < rounds; ++round) {
    const bool is_real = round > 0;
    const RouterPart<runs<Experts>> weights(p, blockIdx.x * runs<Experts> * block_experts);
    if (is_real) await_previous_kernel();
    shared.token[own_warp()][lane_index()] = x = norm.compute(shared.squares, is_real);
    __syncwarp();  // the warp's columns are written
    send_logits<Type>(p, weights, round, shared);
    if (role > 1) continue;

    shared.inboxes[round].wait();
    const int expert = chooser.choose(shared.logits[round], shared.chosen[role]);
    const bool has_choice = lane_index() < route.rule.top_k;
    if (role == 0) {
      if (!is_real && has_choice) __stcg(route.handover.forecast + lane_index(), expert);
      const int group = group_for(expert, forecast);
      if (is_real) publish_groups(route, is_routed, expert, group);
      forecast = expert;
    } else {
      const float weight = chooser.weigh(shared.logits[round], expert);
      if (is_real && has_choice) route.weights[lane_index()] = is_routed ? weight : 0;
    }
  }

  if (blockIdx.x > 0) {
    if (norm.exists()) store_sorted<Type>(p, x);
    clear_sums(route.handover);
  } else if (norm.exists()) {
    shared.inboxes[1].wait();  // every block has read the residual, since it sent logits
    norm.store_residual();
    static_cast<uint2*>(route.tokens.x.data)[threadIdx.x] = x;
  }
}

template <DType Type>
auto kernel_for(int experts) {
  if (experts <= usual_experts) return forecast_and_route_kernel<Type, usual_experts>;
  return experts <= many_experts ? forecast_and_route_kernel<Type, many_experts>
                                 : forecast_and_route_kernel<Type, max_experts>;
}

}  // namespace

void forecast_and_route(const Route& args, const TensorView& router, cudaStream_t stream) {
  const Params params{
      .route = args, .router = router.as<uint4>(), .width = static_cast<int>(router.shape[1])};
  // Every block must send logits, which also tells the first that it has read the residual.
  const bool has_two_runs = args.experts > usual_experts && args.experts <= many_experts;
  const int at_once = (has_two_runs ? runs<many_experts> : 1) * block_experts;
  const int blocks = std::min(ceil_div(args.experts, at_once), max_blocks);
  launch_early(
      router.dtype == DType::bf16 ? kernel_for<DType::bf16>(args.experts)
                                  : kernel_for<DType::f16>(args.experts),
      {.grid = static_cast<unsigned>(blocks), .block = quick_norm_threads, .cluster = blocks},
      stream, params);
}

}  // namespace octavo::ops::cuda
