#pragma once

// What a thread block of `recur` holds: its shared memory, its head's state, and the tokens'
// inputs.

#include "ops/cuda/delta/journal.cuh"

namespace octavo::ops::cuda::delta::sequential {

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

  /// Adds the inputs of a block's first drafts to the tail.
  __device__ __forceinline__ void accept(int drafts, const float* block) {
    if (own_warp() > v_part || !channels_.exist) return;
#pragma unroll 1
    for (int i = max(drafts - Tail::size, 0); i < drafts; ++i) {
      tail_.push(Quad::at(block + args_.shape.draft_start(i) + channels_.first));
    }
  }

  /// Starts to fetch the rows after the first, so that no later `read` waits for memory.
  __device__ __forceinline__ void look_ahead(const Chunk& chunk) const {
    const int count = min(chunk.count, most_short_tokens);
    if (own_warp() < gates_warp) {
#pragma unroll 1
      for (int i = 1; i < count; ++i) reader_.prefetch(chunk.first_row + i);
    } else if (own_warp() < gates_warp + 2 && lane_index() < count) {
      gates_.prefetch(chunk.first_row + lane_index(), own_warp() == gates_warp);
    }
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
    if (stores()) tail_.store(args_.shape, channels_, block);
  }

  /// Stores the input that was read last.
  __device__ __forceinline__ void store_draft(int draft, float* block) const {
    if (!stores() || !channels_.exist) return;
    *reinterpret_cast<float4*>(block + args_.shape.draft_start(draft) + channels_.first) =
        tail_.inputs[Tail::size - 1].whole();
  }

 private:
  /// For a whole warp.
  __device__ __forceinline__ bool stores() const {
    const auto earlier = static_cast<int>(__shfl_sync(all_lanes, earlier_arrivals_, 0));
    const bool is_last = earlier == value_heads_per_key(args_.shape) - 1;
    return own_warp() == v_part || (own_warp() < v_part && is_last);
  }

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

}  // namespace octavo::ops::cuda::delta::sequential
