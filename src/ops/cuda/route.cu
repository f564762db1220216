// From a router's logits to rows sorted by expert, by a counting sort.
//
// One kernel chooses and counts, a tile of tokens at a time, and a second copies each token to its
// rows. For a lone tile one kernel does both: each token's block chooses for all of them, which is
// quicker than waiting for another kernel. The order of an expert's rows may vary from run to run,
// but no row's result depends on its place.

#include "ops/cuda/route.h"

#include "ops/cuda/row_grid.cuh"
#include "ops/cuda/row_io.cuh"
#include "ops/cuda/votes.cuh"

namespace octavo::ops::cuda {
namespace {

/// A block chooses for this many tokens, with a warp for each.
constexpr int tile_tokens = 16;
constexpr int tile_threads = tile_tokens * warp_size;
static_assert(tile_threads >= max_experts);

struct Choice {
  int expert = -1;
  float weight = 0;
};

/// For the whole block. Waits for the logits, calls `meanwhile`, and returns the lane's choice for
/// its warp's token.
template <int Experts, class Meanwhile>
__device__ __forceinline__ Choice vote(const Route& p, int token,
                                       Votes<Experts, tile_tokens>& votes, Meanwhile meanwhile) {
  votes.clear();
  Chooser<Experts / warp_size> chooser(p);
  const bool takes_part = is_present(p.tokens, token);
  const float* logits = p.logits + std::int64_t{token} * p.experts;
  __syncthreads();  // the votes are clear
  await_inputs();
  meanwhile();
  Choice choice;
  if (takes_part) {
    choice.expert = chooser.choose(logits, votes.chosen[own_warp()]);
    if (choice.expert >= 0) votes.add(choice.expert, own_warp());
    choice.weight = chooser.weigh(logits, choice.expert);
  }
  __syncthreads();  // they are all cast
  return choice;
}

/// The sum of the earlier lanes' values.
__device__ __forceinline__ int sum_before(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const int earlier = __shfl_up_sync(all_lanes, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  return sum - value;
}

template <int Experts>
struct Places {
  int starts[Experts];  ///< each expert's first row
  int rows[max_top_k];  ///< of the block's token
};

/// For one warp, whose lanes hold neighbouring experts' counts: lists their groups.
template <int PerLane>
__device__ __forceinline__ void list_groups(const Route& p, const int (&counts)[PerLane],
                                            const int* starts) {
  const int height = p.grouping.height;  // a power of two
  int groups = 0;
  int reached = 0;
#pragma unroll
  for (const int count : counts) {
    groups += (count + height - 1) >> (__ffs(height) - 1);
    reached += count > 0;
  }
  int group = sum_before(groups);
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const int expert = lane_index() * PerLane + i;
#pragma unroll 1
    for (int done = 0; done < counts[i]; done += height) {
      p.groups[group++] = {expert, starts[expert] + done, min(height, counts[i] - done)};
    }
  }
  if (lane_index() == warp_size - 1) *p.group_count = group;
  count_reached(p.tokens, __reduce_add_sync(all_lanes, reached));
}

/// For the whole block, of which one warp `leads`: finds the rows of token `blockIdx.x`. Each of
/// that warp's lanes has one choice's `expert`, and its `rank` among that expert's
/// `count_of(expert)` rows.
template <int Experts, class Count>
__device__ __forceinline__ void place(const Route& p, bool leads, int expert, int rank,
                                      Count count_of, Places<Experts>& places) {
  constexpr int per_lane = Experts / warp_size;
  int counts[per_lane];
  if (leads) {
    const int alignment = p.grouping.alignment;  // a power of two
    const auto aligned = [&](int count) { return (count + alignment - 1) & -alignment; };
    int rows = 0;
#pragma unroll
    for (int i = 0; i < per_lane; ++i)
      rows += aligned(counts[i] = count_of(lane_index() * per_lane + i));
    int row = sum_before(rows);
#pragma unroll
    for (int i = 0; i < per_lane; row += aligned(counts[i++]))
      places.starts[lane_index() * per_lane + i] = row;
    __syncwarp();  // the starts are written
    if (lane_index() < p.rule.top_k) {
      p.rows[blockIdx.x * p.rule.top_k + lane_index()] = places.rows[lane_index()] =
          expert < 0 ? -1 : places.starts[expert] + rank;
    }
  }
  __syncthreads();  // the rows are known
  if (leads && blockIdx.x == 0) list_groups(p, counts, places.starts);
}

/// Writes token `blockIdx.x` to its sorted `rows`.
template <Rounding Kind, int Held>
__device__ __forceinline__ void copy_to_experts(const Route& p, const RowShare<Held>& share,
                                                const HeldWords<Held>& token, const int* rows) {
  if (rows[0] < 0) return;
  write_row<Kind>(
      share, p.sorted, [&](Slot slot) { return Octet::unpack(p.tokens.x.dtype, token.get(slot)); },
      [&](auto visit) {
#pragma unroll 4
        for (int j = 0; j < p.rule.top_k; ++j) visit(std::int64_t{rows[j]});
      });
}

__device__ __forceinline__ uint4* own_token(const Route& p) {
  return static_cast<uint4*>(p.tokens.x.data) + grid_row() * p.tokens.x.shape[1] / Octet::size;
}

/// A block for each token of a lone tile.
template <Rounding Kind, int Experts>
__global__ void __launch_bounds__(tile_threads, 1)
    route_few_kernel(const __grid_constant__ Route p) {
  __shared__ Votes<Experts, tile_tokens> votes;
  __shared__ Places<Experts> places;
  const RowShare<2> share(p.tokens.x);
  HeldWords token(share, nullptr);
  const auto [expert, weight] =
      vote(p, own_warp(), votes, [&] { token = HeldWords(share, own_token(p)); });
  const bool leads = own_warp() == static_cast<int>(blockIdx.x);
  if (leads && lane_index() < p.rule.top_k)
    p.weights[blockIdx.x * p.rule.top_k + lane_index()] = weight;
  place(
      p, leads, expert, votes.count_before(max(expert, 0), own_warp()),
      [&](int each) { return votes.count(each); }, places);
  copy_to_experts<Kind>(p, share, token, places.rows);
}

/// A block for each tile. For now, a choice's row is its rank × `max_experts` + its expert.
template <int Experts>
__global__ void __launch_bounds__(tile_threads) choose_kernel(const __grid_constant__ Route p) {
  __shared__ Votes<Experts, tile_tokens> votes;
  __shared__ int ranks[Experts];  // of the tile's first vote for each
  const int token = static_cast<int>(blockIdx.x * tile_tokens) + own_warp();
  const auto [expert, weight] = vote(p, token, votes, [] {});
  if (const auto each = static_cast<int>(threadIdx.x); each < p.experts && votes.count(each) > 0) {
    ranks[each] = atomicAdd(p.totals + each, votes.count(each));
  }
  __syncthreads();  // the ranks are known
  if (token >= p.tokens.x.shape[0] || lane_index() >= p.rule.top_k) return;
  const int index = token * p.rule.top_k + lane_index();
  p.rows[index] =
      expert < 0 ? -1
                 : (ranks[expert] + votes.count_before(expert, own_warp())) * max_experts + expert;
  p.weights[index] = weight;
}

/// A block for each token.
template <Rounding Kind, int Experts>
__global__ void __launch_bounds__(max_row_threads, 1)
    scatter_kernel(const __grid_constant__ Route p) {
  __shared__ Places<Experts> places;
  const RowShare<2> share(p.tokens.x);
  await_inputs();
  const HeldWords token(share, own_token(p));
  const int choice = static_cast<int>(threadIdx.x) < p.rule.top_k
                         ? p.rows[blockIdx.x * p.rule.top_k + threadIdx.x]
                         : -1;
  place(
      p, own_warp() == 0, choice % max_experts, choice / max_experts,
      [&](int expert) { return expert < p.experts ? p.totals[expert] : 0; }, places);
  copy_to_experts<Kind>(p, share, token, places.rows);
}

template <int Experts>
void route_among(const Route& p, cudaStream_t stream) {
  const auto tokens = static_cast<unsigned>(p.tokens.x.shape[0]);
  const auto row_warps =
      static_cast<unsigned>(ceil_div(p.tokens.x.shape[1], warp_size * Octet::size));
  with_rounding(p.sorted.format.rounding, [&](auto kind) {
    if (tokens <= tile_tokens) {
      const int warps = std::min<int>(std::max(tokens, row_warps), tile_tokens);
      return launch_early(route_few_kernel<kind.value, Experts>, {tokens, warps * warp_size},
                          stream, p);
    }
    launch_early(choose_kernel<Experts>, {ceil_div(tokens, tile_tokens), tile_threads}, stream, p);
    const int threads = std::min<int>(ceil_div(row_warps, 2) * warp_size, max_row_threads);
    launch_early(scatter_kernel<kind.value, Experts>, {tokens, threads}, stream, p);
  });
}

}  // namespace

void route(const Route& args, cudaStream_t stream) {
  if (args.experts <= usual_experts) return route_among<usual_experts>(args, stream);
  args.experts <= many_experts ? route_among<many_experts>(args, stream)
                               : route_among<max_experts>(args, stream);
}

}  // namespace octavo::ops::cuda
