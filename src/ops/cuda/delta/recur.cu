// The delta rule token by token, in float32, for decodes and other short chunks. A block holds one
// value head's state in its registers, so the state is read once. It is written only when its
// journal has no room for the new updates.

#include "core/integer.h"
#include "device/cuda/launch.h"
#include "ops/cuda/delta/journal.cuh"
#if __CUDA_ARCH__ >= 900
#include "device/cuda/sm90/tensor_map.cuh"
#endif

namespace octavo::ops::cuda::delta {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * warp_size;
/// The first four warps each read the `Part` of their number, and the next two the gates.
constexpr int gates_warp = z_part + 1;
static_assert(z_part + max_delta_updates <= warps, "the warps with no tail read the journal");

struct Token {
  Quad parts[z_part + 1][warp_size];  ///< activated
  float decay;
  float strength;
};

struct Shared {
  Convolution convolutions[v_part + 1][warp_size];  ///< each thread's own, to spare its registers
  Update updates[max_delta_updates];
  Token tokens[2];  ///< in turn, so that one can be read from memory while the other is in use
  // Each warp's share of kᵀS and of qᵀS, for the state before the token.
  Quad recalls[warps][warp_size];
  Quad readouts[warps][warp_size];
};

/// A thread's share of a head's state: its warp's rows, in its lane's columns.
class State {
 public:
  /// `block` is null for zeros.
  __device__ __forceinline__ State(const DeltaShape& shape, int head, const float* block)
      : shape_(shape), head_(head) {
    if (block == nullptr) return;
    for_each_stored(block, [](Quad& row, const float* place) {
      row = Quad::of(__ldcs(reinterpret_cast<const float4*>(place)));
    });
  }

  __device__ __forceinline__ void store(float* block) {
    for_each_stored(block, [](const Quad& row, float* place) {
      __stcs(reinterpret_cast<float4*>(place), row.whole());
    });
  }

  /// The warp's share of vectorᵀS.
  __device__ __forceinline__ Quad times(const Quad* vector) const {
    Quad sum = {};
#pragma unroll
    for (int i = 0; i < height; ++i) sum.add(rows_[i], own_element(vector, i));
    return sum;
  }

  /// S = decay × S + key ⊗ change.
  __device__ __forceinline__ void update(float decay, const Quad* key, const Quad& change) {
#pragma unroll
    for (int i = 0; i < height; ++i) {
      rows_[i] = rows_[i] * decay;
      rows_[i].add(change, own_element(key, i));
    }
  }

 private:
  static constexpr int height = head_dim / warps;

  __device__ __forceinline__ static float own_element(const Quad* vector, int i) {
    return vector[own_warp() * (height / Quad::size) + i / Quad::size][i % Quad::size];
  }

  template <class Float, class Visit>
  __device__ __forceinline__ void for_each_stored(Float* block, Visit visit) {
    if (shape_.key_dim == head_dim && shape_.value_dim == head_dim) {
      for_each_within(head_dim, head_dim, block, visit);  // with constant offsets, and no tests
    } else {
      // Pinned, or the loads' offsets would be held in registers for the stores.
      for_each_within(shape_.key_dim, pinned(shape_.value_dim), block, visit);
    }
  }

  template <class Float, class Visit>
  __device__ __forceinline__ void for_each_within(int key_dim, int width, Float* block,
                                                  Visit visit) {
    const int first_row = own_warp() % warps * height;
    const int column = lane_index() * Quad::size;
    const int stored = column < width ? key_dim - first_row : 0;
    Float* first = block + (head_ * key_dim + first_row) * width + column;
#pragma unroll
    for (int i = 0; i < height; ++i) {
      if (i < stored) visit(rows_[i], first + i * width);
    }
  }

  const DeltaShape& shape_;
  int head_;
  Quad rows_[height] = {};
};

/// A warp's part in bringing tokens into shared memory. Making it reads only weights and the tail.
class Intake {
 public:
  __device__ __forceinline__ Intake(const DeltaRule& args, int head, const float* block,
                                    Shared& shared)
      : args_(args),
        channels_(own_channels(args.shape, head)),
        reader_(args.qkvz, channels_),
        convolution_(shared.convolutions[own_warp() % (v_part + 1)][lane_index()]),
        gates_(args, head) {
    if (own_warp() > v_part) return;
    tail_.load(args.shape, channels_, block);
    convolution_ = Convolution::of(args, channels_);
  }

  __device__ __forceinline__ void read(int row, Token& token) {
    if (own_warp() < gates_warp) {
      Quad input[1];
      const auto row_of = [&](int) { return row; };
      reader_.read(args_.out.dtype, row_of, input);
      const Quad x = own_warp() == z_part ? silu(input[0]) : convolution_.advance(tail_, input[0]);
      token.parts[own_warp()][lane_index()] = own_warp() < v_part ? with_length_one(x) : x;
    } else if (threadIdx.x == gates_warp * warp_size) {
      token.decay = expf(gates_.log_decay(row));
    } else if (threadIdx.x == (gates_warp + 1) * warp_size) {
      token.strength = gates_.strength(row);
    }
  }

  // The blocks of several value heads read the same tail of Q and of K, which may be overwritten in
  // place. So each counts its arrival once it has used the old tail, and the last stores the new.

  /// `arrivals` is the request's. The count needs no fence, since it publishes no write.
  __device__ __forceinline__ void arrive(unsigned* arrivals, int head) {
    if (own_warp() >= v_part || lane_index() != 0) return;
    const int sharers = value_heads_per_key(args_.shape);
    earlier_arrivals_ = atomicInc(arrivals + head / sharers * 2 + own_warp(), sharers - 1);
  }

  __device__ __forceinline__ void store_tail(float* block) const {
    const auto earlier = static_cast<int>(__shfl_sync(all_lanes, earlier_arrivals_, 0));
    const bool is_last = earlier == value_heads_per_key(args_.shape) - 1;
    if (own_warp() == v_part || (own_warp() < v_part && is_last))
      tail_.store(args_.shape, channels_, block);
  }

 private:
  __device__ __forceinline__ static Channels own_channels(const DeltaShape& shape, int head) {
    const Channels own = Channels::of(shape, own_warp(), head);
    return {own.first, own.exist && own_warp() < gates_warp};
  }

  const DeltaRule& args_;
  Channels channels_;
  ChannelReader reader_;
  Convolution& convolution_;
  GateReader gates_;
  Tail tail_;
  unsigned earlier_arrivals_ = 0;
};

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
  if (threadIdx.x == threads - 1) prefetch_later_head(args);
  __syncthreads();  // the updates are written
#pragma unroll 1
  for (int i = 0; i < earlier; ++i) {
    const Update& update = shared.updates[i];
    state.update(update.decay, update.key, update.change[lane_index()]);
  }
  const bool defers = chunk.read == chunk.write && earlier + chunk.count <= max_delta_updates;
  const DeltaJournal journal(shape, head, chunk.after(args.blocks));
  await_previous_kernel();

#pragma unroll 1
  for (int i = 0; i < chunk.count; ++i) {
    Token& token = shared.tokens[i % 2];
    intake.read(chunk.first_row + i, token);
    __syncthreads();  // the token is whole, and the previous one's shares have been read
    if (i == 0) intake.arrive(arrivals + request * 2 * shape.key_heads, head);
    const Quad change = answer(state, token, shared, writer, args.out.dtype, chunk.first_row + i);
    const Quad* key = token.parts[k_part];
    if (defers && own_warp() == warps - 2)
      write_update(shape, journal, earlier + i, token.decay, key[lane_index()], change);
    if (!defers || i + 1 < chunk.count) state.update(token.decay, key, change);
  }
  if (!defers) state.store(chunk.after(args.blocks));
  if (threadIdx.x == 0) journal.size() = defers ? static_cast<float>(earlier + chunk.count) : 0;
  intake.store_tail(chunk.after(args.blocks));
}

}  // namespace

void recur(const DeltaRule& args, unsigned* arrivals, cudaStream_t stream) {
  const std::int64_t blocks =
      args.requests.counts.shape[0] * args.shape.value_heads + ceil_div(args.out.shape[0], warps);
  launch_early(recur_kernel, {dim3(static_cast<unsigned>(blocks)), threads}, stream, args,
               arrivals);
}

}  // namespace octavo::ops::cuda::delta
