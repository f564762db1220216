// One thread streams a block's weights through a ring, and starts with the expert that the forecast
// names, long before the router has chosen. Two warpgroups multiply. The members of a team hand one
// another their gate and up sums through L2, where each word is its own flag.

#include "ops/cuda/lone_experts.h"

#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "ops/cuda/activation.cuh"
#include "ops/cuda/sm90/quad.cuh"
#include "ops/cuda/sm90/read_ahead.cuh"
#include "ops/cuda/sm90/step.cuh"

namespace octavo::ops::cuda {
namespace {

using sm90::Pace;
using sm90::queue_step;

constexpr int consumers = 2;
constexpr int consumer_warps = consumers * group_warps;
constexpr int threads = (consumer_warps + 1) * warp_size;
constexpr int stages = 13;
constexpr int box_bytes = group_columns * group_columns;
/// Between a block's reads of a forecast expert's boxes. At this pace, the half of the blocks that
/// find a free multiprocessor early keep memory nearly busy.
constexpr int cycles_per_guess = 650;

using HalfOfBox = TileLayout<group_columns / consumers, TensorMap::box_bytes>;

/// The matrices that a team takes its expert from.
struct Source {
  static Source of(const ExpertWeights& weights) {
    return {.gate_up_map = {weights.gate_up.elements, group_columns},
            .down_map = {weights.down.elements, group_columns},
            .gate_up = weights.gate_up,
            .down = weights.down};
  }

  TensorMap gate_up_map;
  TensorMap down_map;
  Weights gate_up;
  Weights down;
};

struct Params {
  Source sources[2];  ///< of the routed experts, and of the shared one, which is its expert 0
  LoneExperts args;
  int experts;
};

/// A token's codes, with a row for each step. `wgmma` takes eight rows at once, and of the eight
/// columns that it makes, a step keeps its own.
struct Token {
  using Layout = TileLayout<8, TensorMap::box_bytes>;

  __device__ __forceinline__ std::byte* at(int step, int byte) {
    return codes + Layout::offset(step, byte / unit_bytes) + byte % unit_bytes;
  }

  alignas(1024) std::byte codes[Teams::max_steps * TensorMap::box_bytes];
};

struct Shared {
  alignas(1024) std::byte ring[stages][consumers][HalfOfBox::bytes];
  Token input;
  Token gated;
  float gated_scales[Teams::max_steps];
  PhaseBarrier is_routed;  ///< the previous kernel has ended
  PhaseBarrier full[stages];
  PhaseBarrier free[stages];  ///< every consumer has read the stage
};
static_assert(sizeof(Shared) <= 227 << 10, "all that Hopper gives a block");

/// The scales of one of an expert's tiles.
__device__ __forceinline__ const float* scales_of(const Weights& weights, int expert, int tile) {
  return weights.scales + (expert * weights.outputs / group_columns + tile) * weights.scale_stride;
}

/// The thread that fills the ring.
class Feeder {
 public:
  __device__ __forceinline__ Feeder(const Params& p, const Source& source, Shared& shared,
                                    Teams::Member member)
      : p_(p), source_(source), shared_(shared), member_(member) {}

  /// Waits for the team's forecast, or until the routing is known.
  __device__ __forceinline__ int await_forecast() const {
    const volatile std::int32_t& forecast = p_.args.routing.handover.forecast[member_.team];
    int expert = forecast;
    while (expert == Handover::none && !shared_.is_routed.has_ended(0)) expert = forecast;
    return expert;
  }

  /// Until the routing is known, fetches for the expert that is forecast: it fills the ring, and
  /// then brings the first tile of `down` into L2.
  __device__ __forceinline__ void guess(int expert) {
    if (expert < 0 || expert >= p_.experts) return;
    begin(expert);
    const Box down{false, member_.first_tile, 0};
    if (exists(down)) prefetch_to_l2(scales_of(source_.down, expert, down.tile));
    if (next_.is_gate) prefetch_to_l2(scales_of(source_.gate_up, expert, next_.tile));

    Pace pace([&] { return shared_.is_routed.has_ended(0); }, cycles_per_guess);
#pragma unroll 1
    while (exists(next_) && started_ < stages && pace.await_turn()) copy_next();
    if (!exists(next_) || !exists(down)) return;
    const auto* tile = static_cast<const std::byte*>(source_.down.elements.data) +
                       row_of(down) * source_.down.elements.shape[1];
#pragma unroll 1
    for (int i = 0; i < p_.args.teams.channel_steps && pace.await_turn(); ++i)
      prefetch_bulk(tile + i * box_bytes, box_bytes);
  }

  /// Empties the ring if the guess was wrong. No consumer has looked at it yet.
  __device__ __forceinline__ void correct(int expert) {
    if (expert == expert_) return;
#pragma unroll 1
    for (int stage = 0; stage < started_; ++stage) {
      shared_.full[stage].wait(0);
      shared_.full[stage].initialise_again(1);
    }
    publish_to_tensor_cores();
    begin(expert);
  }

  __device__ __forceinline__ void finish() {
#pragma unroll 1
    for (; exists(next_); copy_next()) shared_.free[at_.stage].wait(at_.lap ^ 1);
  }

 private:
  struct Box {
    bool is_gate;
    int tile;
    int step;
  };

  __device__ __forceinline__ void begin(int expert) {
    const bool has_gate = member_.gate_tile < p_.args.teams.gate_tiles();
    expert_ = expert;
    next_ = {has_gate, has_gate ? member_.gate_tile : member_.first_tile, 0};
    at_ = {};
    started_ = 0;
  }

  __device__ __forceinline__ bool exists(Box box) const {
    return box.is_gate || box.tile < p_.args.teams.hidden_steps;
  }

  __device__ __forceinline__ Box after(Box box) const {
    const Teams& teams = p_.args.teams;
    if (++box.step < (box.is_gate ? teams.hidden_steps : teams.channel_steps)) return box;
    return {false, box.is_gate ? member_.first_tile : box.tile + teams.size, 0};
  }

  __device__ __forceinline__ const TensorMap& map_of(Box box) const {
    return box.is_gate ? source_.gate_up_map : source_.down_map;
  }

  __device__ __forceinline__ int row_of(Box box) const {
    const int rows = box.is_gate ? source_.gate_up.outputs : source_.down.outputs;
    return expert_ * rows + box.tile * group_columns;
  }

  __device__ __forceinline__ void copy_next() {
    map_of(next_).copy<Reuse::unlikely>(row_of(next_), next_.step, shared_.ring[at_.stage],
                                        shared_.full[at_.stage]);
    next_ = after(next_);
    at_ = at_.next();
    ++started_;
  }

  const Params& p_;
  const Source& source_;
  Shared& shared_;
  const Teams::Member member_;
  int expert_ = -1;
  Box next_ = {};
  Cursor<stages> at_;
  int started_ = 0;
};

/// One warpgroup's part in a block's work.
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const LoneExperts& args, const Source& source, Shared& shared,
                                      Teams::Member member)
      : args_(args), source_(source), teams_(args.teams), shared_(shared), member_(member) {}

  /// For all consumers. Every sorted row is the token.
  __device__ __forceinline__ void load_input() {
    static_assert(Teams::max_steps * Token::Layout::units <= consumer_warps * warp_size);
    const Operand& sorted = args_.routing.sorted;
    const auto step = static_cast<int>(threadIdx.x / Token::Layout::units);
    token_scale_ =
        __ldcg(sorted.scales + min(lane_index(), teams_.hidden_steps - 1) * sorted.scale_stride());
    if (step < teams_.hidden_steps) {
      *reinterpret_cast<uint4*>(
          shared_.input.at(step, threadIdx.x % Token::Layout::units * unit_bytes)) =
          __ldcg(static_cast<const uint4*>(sorted.elements.data) + threadIdx.x);
    }
    publish_to_tensor_cores();
  }

  /// For all consumers, once the input is in shared memory.
  __device__ __forceinline__ void compute(int expert) {
    const auto down_scale = [&](int tile) {
      return weight_scale(source_.down, expert, min(tile, teams_.hidden_steps - 1),
                          teams_.channel_steps);
    };
    float next_scale = down_scale(member_.first_tile);
    std::uint32_t* team_sums = args_.routing.handover.sums + member_.team * source_.gate_up.outputs;
    if (member_.gate_tile < teams_.gate_tiles()) {
      const std::uint32_t sum =
          multiply(shared_.input, teams_.hidden_steps,
                   weight_scale(source_.gate_up, expert, member_.gate_tile, teams_.hidden_steps));
      if (writes()) {
        store_relaxed(team_sums + member_.gate_tile * group_columns + own_row(),
                      __float_as_uint(unpack_pair(args_.out.dtype, sum).x));
      }
    }
    gate(team_sums);
    auto* out = static_cast<std::uint16_t*>(args_.out.data) +
                member_.team * row_multiple * source_.down.outputs + own_row();
#pragma unroll 1
    for (int tile = member_.first_tile; tile < teams_.hidden_steps; tile += teams_.size) {
      const float scale = next_scale;
      next_scale = down_scale(tile + teams_.size);
      const std::uint32_t sum = multiply(shared_.gated, teams_.channel_steps, scale);
      if (writes()) out[tile * group_columns] = static_cast<std::uint16_t>(sum);
    }
  }

 private:
  static constexpr int batch = 4;  ///< steps whose products are all queued before any is awaited

  /// A row's four lanes hold the sums of two rows, eight apart. The first two write one each.
  __device__ __forceinline__ static int own_row() {
    return static_cast<int>(threadIdx.x / warp_size) * 16 + lane_index() % 2 * 8 + lane_index() / 4;
  }
  __device__ __forceinline__ static bool writes() { return lane_index() % 4 < 2; }

  /// That of the lane's step.
  __device__ __forceinline__ static float weight_scale(const Weights& weights, int expert, int tile,
                                                       int steps) {
    return __ldg(scales_of(weights, expert, tile) + min(lane_index(), steps - 1));
  }

  __device__ __forceinline__ Cursor<stages> ahead(int steps) const {
    const bool wraps = at_.stage + steps >= stages;
    return {at_.stage + steps - (wraps ? stages : 0), at_.lap ^ wraps};
  }

  /// The next tile's sum for `own_row`, in 16 bits.
  __device__ __forceinline__ std::uint32_t multiply(const Token& token, int steps,
                                                    float weight_scale) {
    float sums[2] = {};
#pragma unroll 1
    for (int first = 0; first < steps; first += batch) {
      const int count = min(batch, steps - first);
      multiply_batch(token.codes + first / 8 * Token::Layout::bytes, count);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const float scale = __shfl_sync(all_lanes, weight_scale * token_scale_, first + i);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float part = __shfl_sync(all_lanes, parts_[i][half][i % 2], (first + i) / 2, 4);
          if (i < count) sums[half] = fmaf(part, scale, sums[half]);
        }
      }
    }
    return pack_pair(args_.out.dtype, lane_index() % 2 == 0 ? sums[0] : sums[1], 0);
  }

  /// Fills `parts_` from the next `count` stages, and frees those. The other parts mean nothing.
  __device__ __forceinline__ void multiply_batch(const std::byte* eight_steps, int count) {
    const Cursor<stages> own = ahead(min(lane_index(), count - 1));
    shared_.full[own.stage].wait(own.lap);
    __syncwarp();  // all of the boxes have landed
#pragma unroll
    for (auto& part : parts_) pin(part);
    begin_products();
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      queue_step<DType::e4m3, false>(
          MatrixDescriptor<HalfOfBox>(shared_.ring[ahead(i).stage][consumer_]),
          MatrixDescriptor<Token::Layout>(eight_steps), parts_[i]);
    }
    commit_products();
    at_ = ahead(count);
    await_products<0>(parts_[0]);
#pragma unroll
    for (auto& part : parts_) pin(part);
    if (lane_index() < count) shared_.free[own.stage].arrive_in_block(0);
  }

  /// A warp for each group of channels: waits for the team's gate and up sums, applies the gate and
  /// rounds the result.
  __device__ __forceinline__ void gate(const std::uint32_t* sums) {
    const int steps = teams_.channel_steps;
#pragma unroll 1
    for (auto step = static_cast<int>(threadIdx.x / warp_size); step < steps;
         step += consumer_warps) {
      const auto* own = reinterpret_cast<const uint4*>(sums + step * group_columns) + lane_index();
      uint4 words[2];
      const auto largest = [](uint4 four) { return max(max(four.x, four.y), max(four.z, four.w)); };
      do {
        words[0] = load_relaxed(own);
        words[1] = load_relaxed(own + steps * warp_size);
      } while (__any_sync(all_lanes, max(largest(words[0]), largest(words[1])) == Handover::blank));
      auto gated = bits_as<Quad>(words[1]);
#pragma unroll
      for (int i = 0; i < Quad::size; ++i)
        gated[i] *= activate(args_.activation, bits_as<Quad>(words[0])[i]);
      const auto [codes, scale] = gated.round_group();
      *reinterpret_cast<std::uint32_t*>(shared_.gated.at(step, Quad::size * lane_index())) = codes;
      if (lane_index() == 0) shared_.gated_scales[step] = scale;
    }
    publish_to_tensor_cores();
    sync_two_groups(1);  // all groups are written
    token_scale_ = shared_.gated_scales[min(lane_index(), steps - 1)];
  }

  const LoneExperts& args_;
  const Source& source_;
  const Teams& teams_;
  Shared& shared_;
  const Teams::Member member_;
  const int consumer_ = group_index();
  Cursor<stages> at_;
  float token_scale_ = 0;  ///< of the lane's step
  float parts_[batch][2][2] = {};
};

/// The team's expert, or -1 for a padding token.
__device__ __forceinline__ int expert_of(const Routing& routing, int team) {
  const int groups = __ldcg(routing.group_count);
  const int expert = __ldcg(&routing.groups[team].expert);
  return groups > 0 ? expert : -1;
}

template <bool HasShared>
__global__ void __launch_bounds__(threads, 1)
    lone_experts_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const Routing& routing = p.args.routing;
  const Teams::Member member = p.args.teams[static_cast<int>(blockIdx.x)];
  const bool is_shared = HasShared && member.team == routing.top_k;
  const Source& source = p.sources[is_shared];
  if (threadIdx.x < stages) {
    shared.full[threadIdx.x].initialise(1);
    shared.free[threadIdx.x].initialise(consumer_warps);
    if (threadIdx.x == 0) shared.is_routed.initialise(consumer_warps);
    publish_to_tensor_cores();
  }
  if (threadIdx.x == threads - 1) {
    source.gate_up_map.prepare();
    source.down_map.prepare();
  }
  __syncthreads();  // the barriers exist

  const bool is_consumer = group_index() < consumers;
  const bool is_feeder = threadIdx.x == consumer_warps * warp_size;
  Consumer consumer(p.args, source, shared, member);
  Feeder feeder(p, source, shared, member);
  if (is_feeder) feeder.guess(is_shared ? 0 : feeder.await_forecast());
  __syncwarp();
  await_previous_kernel();  // before releasing: see `Groups`
  release_next_kernel();
  const int expert = is_shared ? 0 : expert_of(routing, member.team);
  if (is_consumer) {
    shared.is_routed.arrive();
    consumer.load_input();
  }
  if (is_feeder) feeder.correct(expert);
  __syncthreads();  // the input is written, and the ring holds the right weights or none
  if (is_consumer && expert >= 0) consumer.compute(expert);
  if (is_feeder && expert >= 0) feeder.finish();
  if (is_feeder && !is_shared && member.gate_tile == 0)
    routing.handover.forecast[member.team] = Handover::none;
}

}  // namespace

void run_lone_experts(const LoneExperts& args, cudaStream_t stream) {
  const bool has_shared = args.routing.handover.has_shared;
  const Source routed = Source::of(args.routed);
  const Params params{
      .sources = {routed, has_shared ? Source::of(args.shared) : routed},
      .args = args,
      .experts = static_cast<int>(routed.down.elements.shape[0] / routed.down.outputs)};
  launch_early(has_shared ? lone_experts_kernel<true> : lone_experts_kernel<false>,
               {static_cast<unsigned>(args.teams.blocks()), threads, sizeof(Shared)}, stream,
               params);
}

}  // namespace octavo::ops::cuda
