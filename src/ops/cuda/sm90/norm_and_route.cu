// The norm, the router and the sort of a token or two in one kernel, where three would mostly wait
// for one another. Every block of one cluster norms all tokens, finds their logits for its share of
// the experts, and sends those to all. Then each chooses, and writes its share of the sorted rows.

#include <cooperative_groups.h>

#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/sm90/cluster.cuh"
#include "ops/cuda/quick_norm.cuh"
#include "ops/cuda/router.cuh"
#include "ops/cuda/votes.cuh"

namespace octavo::ops::cuda {
namespace {

constexpr int max_blocks = 8;
constexpr int warps = quick_norm_warps;
/// No expert has more than `row_multiple` rows then, so group g starts at row g × `row_multiple`.
constexpr int max_tokens = 2;
static_assert(max_tokens <= row_multiple);

struct Params {
  Route route;
  TensorView router;
  int tokens;
  int width;
  int token_warps;
};

template <int Experts>
struct Shared {
  WarpValues squares[max_tokens];
  WarpValues peaks[max_tokens];
  float parts[max_tokens * block_experts][warps + 4];  ///< of the logits, padded against conflicts
  float logits[max_tokens][Experts];
  Votes<Experts, max_tokens> votes;
  unsigned reached[Experts / warp_size];  ///< a bit for each expert
  Inbox inbox;                            ///< of the logits

  /// For the whole block, before the cluster meets.
  __device__ __forceinline__ void set_up() {
    votes.clear();
    if (threadIdx.x < Experts / warp_size) reached[threadIdx.x] = 0;
    if (threadIdx.x < max_tokens * warps) {
      squares[threadIdx.x / warps].values[threadIdx.x % warps] = 0;
      peaks[threadIdx.x / warps].values[threadIdx.x % warps] = 0;
    }
    if (threadIdx.x == 0) inbox.initialise();
  }

  __device__ __forceinline__ void add_vote(int expert, int token) {
    votes.add(expert, token);
    atomicOr(&reached[expert / warp_size], 1U << expert % warp_size);
  }

  /// The reached experts before this one.
  __device__ __forceinline__ int group_of(int expert) const {
    int group = 0;
#pragma unroll
    for (int word = 0; word < Experts / warp_size; ++word) {
      const int bits = min(max(expert - word * warp_size, 0), warp_size);
      group += __popc(__funnelshift_lc(0, reached[word], warp_size - bits));
    }
    return group;
  }

  __device__ __forceinline__ int row_of(int expert, int token) const {
    return group_of(expert) * row_multiple + votes.count_before(expert, token);
  }
};

/// The router's input, [tokens, `token_warps` × 32]. Its size varies, so that a lone token's block
/// fits beside a streamed GEMM's, and can fetch its weights early.
extern __shared__ uint4 normed[];

/// A warp's weights: its columns of 16 experts.
struct RouterPart {
  RowPart top;
  RowPart bottom;

  __device__ __forceinline__ static RouterPart load(const TensorView& router, int first_expert,
                                                    int column) {
    const int expert = first_expert + lane_index() / 4;
    return {RowPart::load(router, expert, column), RowPart::load(router, expert + 8, column)};
  }

  /// For those that registers cannot hold yet. A lane takes half of an expert's.
  __device__ __forceinline__ static void prefetch(const TensorView& router, int first_expert,
                                                  int first_column) {
    const int expert = first_expert + lane_index() / 2;
    const int column = first_column + lane_index() % 2 * warp_columns / 2;
    if (expert < router.shape[0] && column < router.shape[1])
      prefetch_to_l2(static_cast<const std::uint16_t*>(router.data) + expert * router.shape[1] +
                     column);
  }
};

/// For the whole block. `weights` are the first that the warp needs.
template <DType Type, int Experts>
__device__ __forceinline__ void send_logits(const Params& p, RouterPart weights,
                                            Shared<Experts>& shared) {
  const int pitch = p.token_warps * warp_size * Octet::size;
  const auto add_columns = [&](int column, float(&sums)[4]) {
    add_products<Type>(weights.top, weights.bottom,
                       RowPart::load(normed, p.tokens, p.width, pitch, lane_index() / 4, column),
                       sums);
  };
  for (int first = blockIdx.x * block_experts;;) {
    float sums[4] = {};
    add_columns(own_warp() * warp_columns, sums);
    if (const int column = (warps + own_warp()) * warp_columns; column < p.width) {
      weights = RouterPart::load(p.router, first, column);
      add_columns(column, sums);
    }
    if (lane_index() % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        shared.parts[i % 2 * block_experts + lane_index() / 4 + i / 2 * 8][own_warp()] = sums[i];
    }
    __syncthreads();  // every warp's part is written

    // A warp for each block that they go to.
    const int token = lane_index() / block_experts;
    const int expert = first + lane_index() % block_experts;
    if (own_warp() < static_cast<int>(gridDim.x) && token < p.tokens && expert < p.route.experts) {
      float logit = reinterpret_cast<const WarpValues*>(shared.parts[lane_index()])->total(Sum{});
      if (p.route.logit_bias != nullptr) logit += p.route.logit_bias[expert];
      shared.inbox.send(own_warp(), &shared.logits[token][expert], logit);
    }
    first += max_blocks * block_experts;
    if (Experts == usual_experts || first >= p.route.experts) return;
    weights = RouterPart::load(p.router, first, own_warp() * warp_columns);
    __syncthreads();  // the parts have been read
  }
}

/// A thread's octet of a token, as the experts want it.
template <DType Type>
class ExpertInput {
 public:
  /// For the whole warp. `peaks` are those of the token's warps.
  __device__ __forceinline__ ExpertInput(const Operand& sorted, uint4 words,
                                         const WarpValues& peaks)
      : sorted_(sorted), words_(words), scale_(sorted.format.fixed_scale) {
    const Rounding rounding = sorted.format.rounding;
    if (rounding == Rounding::none) return;
    const Octet octet = Octet::unpack(Type, words);
    if (rounding == Rounding::per_row) scale_ = scale_for_peak(peaks.total(Max{}));
    if (rounding == Rounding::per_group)
      scale_ = scale_for_peak(reduce_lanes(octet.peak(), Max{}, group_columns / Octet::size));
    const uint2 codes = codes_of(octet, scale_);
    words_ = {codes.x, codes.y, 0, 0};
  }

  __device__ __forceinline__ void store(int row, int column) const {
    const Rounding rounding = sorted_.format.rounding;
    const int index = (row * static_cast<int>(sorted_.width()) + column) / Octet::size;
    if (rounding == Rounding::none) {
      static_cast<uint4*>(sorted_.elements.data)[index] = words_;
    } else {
      static_cast<uint2*>(sorted_.elements.data)[index] = {words_.x, words_.y};
    }
    if (rounding == Rounding::per_group ? column % group_columns == 0
                                        : rounding == Rounding::per_row && column == 0) {
      sorted_.scales[column / group_columns * static_cast<int>(sorted_.scale_stride()) + row] =
          scale_;
    }
  }

 private:
  const Operand& sorted_;
  uint4 words_;
  float scale_;
};

/// For a token's warp, whose lanes have its choices.
template <int Experts>
__device__ __forceinline__ void publish_rows(const Route& p, const Shared<Experts>& shared,
                                             int token, int expert) {
  const int row = expert < 0 ? -1 : shared.row_of(expert, token);
  if (lane_index() < p.rule.top_k) p.rows[token * p.rule.top_k + lane_index()] = row;
  if (row >= 0 && row % row_multiple == 0)
    p.groups[row / row_multiple] = {expert, row, shared.votes.count(expert)};
  if (token > 0) return;
  const int groups = shared.group_of(Experts);
  if (lane_index() == 0) *p.group_count = groups;
  count_reached(p.tokens, groups);
}

/// A thread's octet of it, where `x` is that of the experts' input.
template <DType Type, class Update>
__device__ __forceinline__ uint4 router_input(const Route& p, const QuickNorm<Type, Update>& norm,
                                              uint4 x, int column) {
  if (p.router_gains == nullptr) return x;
  return norm.with_gains(Octet::load(p.router_gains, DType::f32, column)).pack(Type);
}

template <DType Type, int Experts>
__global__ void __maxnreg__(quick_norm_registers)
    norm_and_route_kernel(const __grid_constant__ Params p) {
  __shared__ Shared<Experts> shared;
  const Route& route = p.route;
  const int token = min(own_warp() / p.token_warps, p.tokens - 1);
  const int token_warp = own_warp() - token * p.token_warps;
  const int column = (token_warp * warp_size + lane_index()) * Octet::size;
  const OctetPlace place{token, column, column < p.width};
  QuickNorm<Type, PendingBiasedResult<Type>> norm(route.tokens.norm, place);
  const auto weights =
      RouterPart::load(p.router, blockIdx.x * block_experts, own_warp() * warp_columns);
  RouterPart::prefetch(p.router, blockIdx.x * block_experts, (warps + own_warp()) * warp_columns);
  // The last warps choose, since they are the likeliest to have no octets.
  const int chosen_for = warps - 1 - own_warp();
  const bool chooses = is_present(route.tokens, chosen_for);
  const bool is_routed = place.exists && is_present(route.tokens, token);
  Chooser<Experts / warp_size> chooser(route);
  shared.set_up();
  if (route.logit_bias != nullptr && static_cast<int>(threadIdx.x) < route.experts)
    prefetch_to_l1(route.logit_bias + threadIdx.x);
  if (route.router_gains != nullptr && place.exists) prefetch_to_l1(route.router_gains + column);
  cooperative_groups::this_cluster().sync();  // every block is set up
  if (threadIdx.x == 0) shared.inbox.expect(p.tokens * route.experts * sizeof(float));
  await_inputs();

  const uint4 x = norm.compute(shared.squares[token], token_warp).pack(Type);
  if (place.exists) normed[threadIdx.x] = router_input(route, norm, x, column);
  if (route.sorted.format.rounding == Rounding::per_row)
    shared.peaks[token].put(token_warp, Octet::unpack(Type, x).peak(), Max{});
  __syncthreads();  // the tokens are in shared memory
  send_logits<Type>(p, weights, shared);
  const ExpertInput<Type> sorted(route.sorted, x, shared.peaks[token]);
  shared.inbox.wait();

  const int expert =
      chooses ? chooser.choose(shared.logits[chosen_for], shared.votes.chosen[chosen_for]) : -1;
  if (expert >= 0) shared.add_vote(expert, chosen_for);
  if (blockIdx.x == 0 && place.exists) {  // every block has read the residual, since it sent logits
    norm.store_residual();
    *place.in(route.tokens.x) = x;
  }
  __syncthreads();  // the votes are cast

  for (int j = blockIdx.x; is_routed && j < route.rule.top_k; j += gridDim.x) {
    sorted.store(shared.row_of(shared.votes.chosen[token][j], token), column);
  }
  if (chosen_for >= p.tokens) return;
  if (blockIdx.x == 0) publish_rows(route, shared, chosen_for, expert);
  if (blockIdx.x == gridDim.x - 1) {
    const float weight = chooses ? chooser.weigh(shared.logits[chosen_for], expert) : 0;
    if (lane_index() < route.rule.top_k)
      route.weights[chosen_for * route.rule.top_k + lane_index()] = weight;
  }
}

int token_warps(const TensorView& x) {
  return static_cast<int>(ceil_div(x.shape[1], warp_size * Octet::size));
}

template <DType Type>
auto kernel_for(int experts) {
  return experts <= usual_experts ? norm_and_route_kernel<Type, usual_experts>
                                  : norm_and_route_kernel<Type, max_experts>;
}

}  // namespace

bool norms_and_routes(const RoutedTokens& tokens, int experts) {
  if (experts <= block_experts) return false;  // a lone block cannot send
  const std::int64_t count = tokens.x.shape[0];
  return adds_and_norms(tokens.norm) && tokens.norm.update.mixture.outputs == nullptr &&
         count <= max_tokens && count * token_warps(tokens.x) <= warps;
}

void norm_and_route(const Route& args, const TensorView& router, cudaStream_t stream) {
  const TensorView& x = args.tokens.x;
  const Params params{.route = args,
                      .router = router,
                      .tokens = static_cast<int>(x.shape[0]),
                      .width = static_cast<int>(x.shape[1]),
                      .token_warps = token_warps(x)};
  const int blocks = std::min(ceil_div(args.experts, block_experts), max_blocks);
  const Launch launch{
      .grid = static_cast<unsigned>(blocks),
      .block = quick_norm_threads,
      .shared_bytes = sizeof(uint4) * params.tokens * params.token_warps * warp_size,
      .cluster = blocks};
  launch_early(x.dtype == DType::bf16 ? kernel_for<DType::bf16>(args.experts)
                                      : kernel_for<DType::f16>(args.experts),
               launch, stream, params);
}

}  // namespace octavo::ops::cuda
