// The delta rule token by token, in float32, for decodes and other short chunks. A block holds one
// value head's state in its registers, so the state is read once. It is written only when its
// journal has no room for the new updates.

#include "core/integer.h"
#include "device/cuda/launch.h"
#include "ops/cuda/delta/recur_parts.cuh"
#if __CUDA_ARCH__ >= 900
#include "device/cuda/sm90/tensor_map.cuh"
#endif

namespace octavo::ops::cuda::delta {
namespace {

using namespace sequential;

__device__ __forceinline__ Quad sum_of_shares(const Quad (&shares)[warps][warp_size]) {
  Quad sum = shares[0][lane_index()];
#pragma unroll
  for (int warp = 1; warp < warps; ++warp) sum.add(shares[warp][lane_index()]);
  return sum;
}

/// Writes the token's row, and returns its change to the state. With the new state's qᵀS taken as
/// decay × qᵀS + (q · k) × change, one sum across the warps serves both.
__device__ __forceinline__ Quad answer(const State& state, const Token& token, Shared& shared,
                                       const OutputWriter& writer, DType dtype, int row) {
  const int lane = lane_index();
  shared.recalls[own_warp()][lane] = state.times(token.parts[k_part]);
  shared.readouts[own_warp()][lane] = state.times(token.parts[q_part]);
  __syncthreads();  // every warp's shares are written
  Quad change = token.parts[v_part][lane];
  change.add(sum_of_shares(shared.recalls), -token.decay);
  change = change * token.strength;
  if (own_warp() == warps - 1) {
    Quad readout = sum_of_shares(shared.readouts) * token.decay;
    readout.add(change, dot(token.parts[q_part][lane], token.parts[k_part][lane]));
    writer.write(dtype, row, readout, token.parts[z_part][lane]);
  }
  return change;
}

__device__ __forceinline__ void replay(State& state, const Update* updates, int count) {
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    state.update(updates[i].decay, updates[i].key, updates[i].change[lane_index()]);
  }
}

/// Applies the updates of a block's first drafts.
__device__ __forceinline__ void accept(State& state, const DeltaShape& shape, int head,
                                       const float* block, int drafts) {
  __shared__ Update updates[max_drafts];
#pragma unroll 1
  for (int i = own_warp(); i < drafts; i += warps) {
    const DeltaDraft draft(shape, i, head, block);
    read_update(shape, draft.decay, draft.key, draft.change, updates[i]);
  }
  __syncthreads();  // the updates are written, and new drafts may take their place in the block
  replay(state, updates, drafts);
}

/// Brings what a later block will read into L2, so that memory stays busy while blocks compute.
/// Earlier GPUs have no such instruction, and some too small an L2.
__device__ __forceinline__ void prefetch_later_head([[maybe_unused]] const DeltaRule& args) {
#if __CUDA_ARCH__ >= 900
  constexpr int lead = 128;  // about a block for each multiprocessor
  const DeltaShape& shape = args.shape;
  const int later = static_cast<int>(blockIdx.x) + lead;
  if (later >= request_count(args) * shape.value_heads) return;
  const Chunk chunk = Chunk::of(args.requests, later / shape.value_heads);
  if (!is_short(args, chunk.count) || chunk.read < 0) return;
  const int head = later % shape.value_heads;
  const auto prefetch = [&](std::int64_t first, int floats) {
    device::cuda::prefetch_bulk(chunk.before(args.blocks) + first, floats * sizeof(float));
  };
  const int floats = shape.key_dim * shape.value_dim;
  prefetch(head * floats, floats);
  prefetch(shape.journal_start(head), shape.journal_floats());
  if (head == 0 && shape.taps > 1)
    prefetch(shape.state_floats(), (shape.taps - 1) * shape.channels());
#endif
}

/// For a whole warp. Row 0's always waits, so that some warp of the kernel does.
__device__ __forceinline__ void clear_if_unowned(const DeltaRule& args, int row) {
  if (row >= args.out.shape[0]) return;
  bool is_owned = false;
#pragma unroll 4
  for (int request = lane_index(); request < request_count(args); request += warp_size) {
    const Chunk chunk = Chunk::of(args.requests, request);
    is_owned |= row >= chunk.first_row && row - chunk.count < chunk.first_row;
  }
  is_owned = __any_sync(all_lanes, is_owned) != 0;
  if (!is_owned || row == 0) await_previous_kernel();
  if (is_owned) return;
  const int octets = args.shape.value_width() / Octet::size;
  uint4* target = static_cast<uint4*>(args.out.data) + std::int64_t{row} * octets;
#pragma unroll 1
  for (int i = lane_index(); i < octets; i += warp_size) target[i] = {};
}

/// A block for each value head of each request, and then a warp for each row.
template <bool HasDrafts>
__global__ void __launch_bounds__(threads, 2)
    recur_kernel(const __grid_constant__ DeltaRule args, unsigned* arrivals) {
  __shared__ Shared shared;
  release_next_kernel();
  const DeltaShape& shape = args.shape;
  const int spare = static_cast<int>(blockIdx.x) - request_count(args) * shape.value_heads;
  if (spare >= 0) return clear_if_unowned(args, spare * warps + own_warp());
  const int request = static_cast<int>(blockIdx.x / shape.value_heads);
  const int head = static_cast<int>(blockIdx.x % shape.value_heads);
  const Chunk chunk = Chunk::of(args.requests, request);
  if (!is_short(args, chunk.count)) return;

  // An earlier step wrote the block, so it can be read early.
  State state(shape, head, chunk.before(args.blocks));
  const OutputWriter writer(args, head);
  Intake intake(args, head, chunk.before(args.blocks), shared);
  const int earlier = read_journal(shape, head, chunk.before(args.blocks), z_part, shared.updates);
  const int accepted = HasDrafts ? entry_of(args.requests.accepted, request) : 0;
  const int firm = chunk.count - (HasDrafts ? entry_of(args.requests.drafts, request) : 0);
  if constexpr (HasDrafts) intake.accept(accepted, chunk.before(args.blocks));
  if (threadIdx.x == threads - 1) prefetch_later_head(args);
  __syncthreads();  // the updates are written
  replay(state, shared.updates, earlier);
  if constexpr (HasDrafts) accept(state, shape, head, chunk.before(args.blocks), accepted);
  const bool defers =
      chunk.read == chunk.write && accepted == 0 && earlier + firm <= max_delta_updates;
  const DeltaJournal journal(shape, head, chunk.after(args.blocks));
  await_previous_kernel();
  if constexpr (HasDrafts) intake.look_ahead(chunk);

  // Takes token i, and has one warp call `note` with its update.
  const auto advance = [&](int i, bool must_update, auto note) {
    Token& token = shared.tokens[i % 2];
    intake.read(chunk.first_row + i, token);
    __syncthreads();  // the token is whole, and the previous one's shares have been read
    if (i == 0) intake.arrive(arrivals + request * 2 * shape.key_heads, head);
    const Quad change = answer(state, token, shared, writer, args.out.dtype, chunk.first_row + i);
    const Quad* key = token.parts[k_part];
    if (own_warp() == warps - 2) note(token.decay, key[lane_index()], change);
    if (must_update || i + 1 < chunk.count) state.update(token.decay, key, change);
  };
#pragma unroll 1
  for (int i = 0; i < firm; ++i) {
    advance(i, !defers, [&](float decay, const Quad& key, const Quad& change) {
      const int entry = earlier + i;
      if (!defers) return;
      write_update(shape, {&journal.decay(entry), journal.key(entry), journal.change(entry)}, decay,
                   key, change);
    });
  }
  if (!defers) state.store(chunk.after(args.blocks));
  if (threadIdx.x == 0) journal.size() = defers ? static_cast<float>(earlier + firm) : 0;
  intake.store_tail(chunk.after(args.blocks));
  if constexpr (HasDrafts) {
#pragma unroll 1
    for (int i = firm; i < chunk.count; ++i) {
      advance(i, false, [&](float decay, const Quad& key, const Quad& change) {
        const DeltaDraft draft(shape, i - firm, head, chunk.after(args.blocks));
        write_update(shape, {draft.decay, draft.key, draft.change}, decay, key, change);
      });
      intake.store_draft(i - firm, chunk.after(args.blocks));
    }
  }
}

}  // namespace

void recur(const DeltaRule& args, unsigned* arrivals, cudaStream_t stream) {
  const std::int64_t blocks =
      args.requests.counts.shape[0] * args.shape.value_heads + ceil_div(args.out.shape[0], warps);
  launch_early(args.shape.drafts > 0 ? recur_kernel<true> : recur_kernel<false>,
               {dim3(static_cast<unsigned>(blocks)), threads}, stream, args, arrivals);
}

}  // namespace octavo::ops::cuda::delta
