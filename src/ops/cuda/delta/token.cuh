#pragma once

// What happens to a token before and after the recurrence. A warp takes one head of it, with four
// channels in each lane.

#include "ops/cuda/block.cuh"
#include "ops/cuda/delta/kernels.h"

namespace octavo::ops::cuda::delta {

struct alignas(16) Quad {
  static constexpr int size = 4;
  float values[size];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }

  __device__ __forceinline__ static Quad of(float4 x) { return {{x.x, x.y, x.z, x.w}}; }
  __device__ __forceinline__ static Quad at(const float* address) {
    return of(*reinterpret_cast<const float4*>(address));
  }

  __device__ __forceinline__ float4 whole() const {
    return make_float4(values[0], values[1], values[2], values[3]);
  }

  __device__ __forceinline__ uint2 pack(DType dtype) const {
    return {pack_pair(dtype, values[0], values[1]), pack_pair(dtype, values[2], values[3])};
  }

  /// Adds `factor` × `other`.
  __device__ __forceinline__ void add(const Quad& other, float factor = 1) {
#pragma unroll
    for (int i = 0; i < size; ++i) values[i] = fmaf(other[i], factor, values[i]);
  }

  __device__ __forceinline__ Quad operator*(float factor) const {
    return {{values[0] * factor, values[1] * factor, values[2] * factor, values[3] * factor}};
  }

  __device__ __forceinline__ Quad operator*(const Quad& by) const {
    return {{values[0] * by[0], values[1] * by[1], values[2] * by[2], values[3] * by[3]}};
  }
};

static_assert(head_dim == warp_size * Quad::size);

// Each is one instruction, where the usual forms spend three more on subnormal numbers.

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Over a whole head.
__device__ __forceinline__ float dot(const Quad& a, const Quad& b) {
  return reduce_lanes(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3], Sum{});
}

__device__ __forceinline__ Quad with_length_one(const Quad& x) {
  return x * fast_rsqrt(dot(x, x) + DeltaRule::length_epsilon);
}

__device__ __forceinline__ float sigmoid(float x) {
  return fast_reciprocal(1 + fast_exp2(x * -log2_e));
}

__device__ __forceinline__ Quad silu(const Quad& x) {
  return x * Quad{{sigmoid(x[0]), sigmoid(x[1]), sigmoid(x[2]), sigmoid(x[3])}};
}

/// The parts of a row of `qkvz`, in order.
enum Part : int { q_part, k_part, v_part, z_part };

__device__ __forceinline__ int value_heads_per_key(const DeltaShape& shape) {
  return shape.value_heads / shape.key_heads;
}

/// A lane's columns of `qkvz`.
struct Channels {
  int first;
  bool exist;  ///< not in a head's padding, which reads as zeros

  /// Of the part that value head `head` uses.
  __device__ __forceinline__ static Channels of(const DeltaShape& shape, int part, int head) {
    const int own = lane_index() * Quad::size;
    if (part < v_part) {
      const int key_head = head / value_heads_per_key(shape);
      return {part * shape.key_width() + key_head * shape.key_dim + own, own < shape.key_dim};
    }
    const int start = part == v_part ? 2 * shape.key_width() : shape.channels();
    return {start + head * shape.value_dim + own, own < shape.value_dim};
  }
};

/// Reads a lane's channels of any row. Making it reads only weights.
class ChannelReader {
 public:
  /// Loads that are under way.
  template <int Rows>
  struct Fetched {
    uint2 words[Rows];
    float scales[Rows];
  };

  __device__ __forceinline__ ChannelReader(const Result& qkvz, Channels channels)
      : qkvz_(qkvz), channels_(channels) {
    const int size = qkvz.splits > 0 ? sizeof(float) : sizeof(std::uint16_t);
    const void* matrix = qkvz.splits > 0 ? qkvz.partials : qkvz.elements.data;
    own_ = static_cast<const std::byte*>(matrix) + pinned(channels.first * size);
    pitch_ = pinned(static_cast<int>(qkvz.elements.shape[1]) * size);
    if (channels.exist && qkvz.column_scales != nullptr)
      scales_ = Quad::at(qkvz.column_scales + channels.first);
  }

  /// Starts to read the rows `row_of(0)`, `row_of(1)` and so on.
  template <int Rows, class RowOf>
  __device__ __forceinline__ Fetched<Rows> fetch(RowOf row_of) const {
    Fetched<Rows> fetched = {};
    if (qkvz_.splits > 0) return fetched;
    if (channels_.exist) {
#pragma unroll
      for (int i = 0; i < Rows; ++i) fetched.words[i] = load<uint2>(row_of(i));
    }
#pragma unroll
    for (float& scale : fetched.scales) scale = 1;
    if (qkvz_.row_scales != nullptr) {
#pragma unroll
      for (int i = 0; i < Rows; ++i) fetched.scales[i] = qkvz_.row_scales[row_of(i)];
    }
    return fetched;
  }

  template <int Rows, class RowOf>
  __device__ __forceinline__ void finish(DType dtype, const Fetched<Rows>& fetched, RowOf row_of,
                                         Quad (&values)[Rows]) const {
    if (qkvz_.splits > 0) {
#pragma unroll
      for (int i = 0; i < Rows; ++i) values[i] = {};
      if (channels_.exist) add_partials(row_of, values);
      return;
    }
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      const float2 low = unpack_pair(dtype, fetched.words[i].x);
      const float2 high = unpack_pair(dtype, fetched.words[i].y);
      values[i] = Quad{{low.x, low.y, high.x, high.y}} * scales_ * fetched.scales[i];
    }
  }

  /// Brings a row into L1.
  __device__ __forceinline__ void prefetch(int row) const {
    if (!channels_.exist) return;
    const auto height = static_cast<int>(qkvz_.elements.shape[0]);
#pragma unroll 1
    for (int split = 0; split < max(qkvz_.splits, 1); ++split)
      prefetch_to_l1(own_ + std::int64_t{split * height + row} * pitch_);
  }

  /// `fetch` and `finish`.
  template <int Rows, class RowOf>
  __device__ __forceinline__ void read(DType dtype, RowOf row_of, Quad (&values)[Rows]) const {
    finish(dtype, fetch<Rows>(row_of), row_of, values);
  }

 private:
  template <class Words>
  __device__ __forceinline__ Words load(int row) const {
    return *reinterpret_cast<const Words*>(own_ + std::int64_t{row} * pitch_);
  }

  /// A single row's are all loaded at once, and several rows' split by split.
  template <int Rows, class RowOf>
  __device__ __forceinline__ void add_partials(RowOf row_of, Quad (&values)[Rows]) const {
    constexpr int at_once = Rows == 1 ? Result::max_splits : 1;
    const auto height = static_cast<int>(qkvz_.elements.shape[0]);
#pragma unroll 1
    for (int first = 0; first < qkvz_.splits; first += at_once) {
#pragma unroll
      for (int i = 0; i < Rows * at_once; ++i) {
        // Beyond the last split it reads that one again, which spares the loads a branch.
        const int split = first + i % at_once;
        const int row = min(split, qkvz_.splits - 1) * height + row_of(i / at_once);
        const Quad part = Quad::of(load<float4>(row));
        if (split < qkvz_.splits) values[i / at_once].add(part);
      }
    }
  }

  const Result& qkvz_;
  Channels channels_;
  const std::byte* own_;  ///< the channels in the first row of the elements, or of the partials
  int pitch_;             ///< in bytes
  Quad scales_ = {{1, 1, 1, 1}};
};

/// The convolution's last inputs in a lane's channels, oldest first. With fewer taps than the
/// limit, the oldest have no place in a block.
struct Tail {
  static constexpr int size = taps - 1;
  Quad inputs[size] = {};

  __device__ __forceinline__ void load(const DeltaShape& shape, Channels channels,
                                       const float* block) {
#pragma unroll
    for (int i = 0; i < size; ++i) {
      if (block != nullptr && is_stored(shape, channels, i))
        inputs[i] = Quad::at(block + place(shape, channels, i));
    }
  }

  __device__ __forceinline__ void store(const DeltaShape& shape, Channels channels,
                                        float* block) const {
#pragma unroll
    for (int i = 0; i < size; ++i) {
      if (is_stored(shape, channels, i))
        *reinterpret_cast<float4*>(block + place(shape, channels, i)) = inputs[i].whole();
    }
  }

  __device__ __forceinline__ void push(const Quad& input) {
#pragma unroll
    for (int i = 1; i < size; ++i) inputs[i - 1] = inputs[i];
    inputs[size - 1] = input;
  }

 private:
  __device__ __forceinline__ static bool is_stored(const DeltaShape& shape, Channels channels,
                                                   int i) {
    return channels.exist && i >= taps - shape.taps;
  }

  __device__ __forceinline__ static std::int64_t place(const DeltaShape& shape, Channels channels,
                                                       int i) {
    return shape.tail_end() + (i - size) * shape.channels() + channels.first;
  }
};

/// The taps of a lane's channels.
struct Convolution {
  Quad weights[taps];

  __device__ __forceinline__ static Convolution of(const DeltaRule& args, Channels channels) {
    Convolution result = {};
    const float* own = static_cast<const float*>(args.convolution.data) + channels.first;
#pragma unroll
    for (int i = 0; i < taps; ++i) {
      const int tap = i - (taps - args.shape.taps);
      if (channels.exist && tap >= 0)
        result.weights[i] = Quad::at(own + tap * args.shape.channels());
    }
    return result;
  }

  /// The activated output for `input`, which then joins the tail.
  __device__ __forceinline__ Quad advance(Tail& tail, const Quad& input) const {
    Quad sum = weights[Tail::size] * input;
#pragma unroll
    for (int i = 0; i < Tail::size; ++i) sum.add(weights[i] * tail.inputs[i]);
    tail.push(input);
    return silu(sum);
  }
};

/// Reads how fast one head forgets and how strongly it writes, in any row. Making it reads only
/// weights.
class GateReader {
 public:
  __device__ __forceinline__ GateReader(const DeltaRule& args, int head)
      : args_(args),
        head_(head),
        rate_(expf(static_cast<const float*>(args.log_rates.data)[head])),
        step_bias_(static_cast<const float*>(args.step_bias.data)[head]) {}

  __device__ __forceinline__ float strength(int row) const { return sigmoid(element(row, head_)); }

  __device__ __forceinline__ float log_decay(int row) const {
    const float a = element(row, args_.shape.value_heads + head_) + step_bias_;
    const float exact = -rate_ * (fmaxf(a, 0) + log1pf(expf(-fabsf(a))));
    return exact < least_log_decay ? least_log_decay : exact;
  }

  /// Brings into L1 what `strength` or `log_decay` will read.
  __device__ __forceinline__ void prefetch(std::int64_t row, bool for_decay) const {
    const Result& ba = args_.ba;
    const std::int64_t index =
        row * ba.elements.shape[1] + head_ + (for_decay ? args_.shape.value_heads : 0);
    if (ba.splits == 0) prefetch_to_l1(static_cast<const std::uint16_t*>(ba.elements.data) + index);
#pragma unroll 1
    for (int i = 0; i < ba.splits; ++i)
      prefetch_to_l1(ba.partials + i * ba.elements.shape[0] * ba.elements.shape[1] + index);
  }

 private:
  /// It leaves nothing of a state, and keeps a tile's sums of logarithms finite and precise.
  static constexpr float least_log_decay = -64;

  /// Without a branch, so that its loads are under way together.
  __device__ __forceinline__ float element(std::int64_t row, int column) const {
    const Result& ba = args_.ba;
    const std::int64_t index = row * ba.elements.shape[1] + column;
    const std::int64_t stride = ba.elements.shape[0] * ba.elements.shape[1];
    const auto* elements = static_cast<const std::uint16_t*>(ba.elements.data);
    const std::uint32_t word = ba.splits == 0 ? elements[index] : 0;
    float value = unpack_pair(ba.elements.dtype, word).x;
    value *= ba.row_scales != nullptr ? ba.row_scales[row] : 1;
    value *= ba.column_scales != nullptr ? ba.column_scales[column] : 1;
#pragma unroll
    for (int i = 0; i < Result::max_splits; ++i)
      value += i < ba.splits ? ba.partials[i * stride + index] : 0;
    return value;
  }

  const DeltaRule& args_;
  int head_;
  float rate_;
  float step_bias_;
};

/// Norms, gates and stores one head of any row. Making it reads only weights.
class OutputWriter {
 public:
  __device__ __forceinline__ OutputWriter(const DeltaRule& args, int head)
      : args_(args), column_(head * args.shape.value_dim + lane_index() * Quad::size) {
    if (exists())
      gains_ = Quad::at(static_cast<const float*>(args.gains.data) + lane_index() * Quad::size);
  }

  /// `readout` is qᵀS for a query of length 1, and `gate` is silu(z). A row that is not
  /// `wanted` is worked out all the same, so that several can be interleaved.
  __device__ __forceinline__ void write(DType dtype, std::int64_t row, const Quad& readout,
                                        const Quad& gate, bool wanted = true) const {
    // Dividing the query by √key_dim would only change how much the norm's epsilon counts.
    const float epsilon = args_.norm_epsilon * static_cast<float>(args_.shape.key_dim);
    const float mean =
        dot(readout, readout) * fast_reciprocal(static_cast<float>(args_.shape.value_dim));
    const Quad out = readout * fast_rsqrt(mean + epsilon) * gains_ * gate;
    auto* target = static_cast<std::uint16_t*>(args_.out.data) + row * args_.out.shape[1] + column_;
    if (wanted && exists()) *reinterpret_cast<uint2*>(target) = out.pack(dtype);
  }

 private:
  __device__ __forceinline__ bool exists() const {
    return lane_index() * Quad::size < args_.shape.value_dim;
  }

  const DeltaRule& args_;
  int column_;
  Quad gains_ = {};
};

}  // namespace octavo::ops::cuda::delta
