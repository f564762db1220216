#pragma once

// Reads that a kernel prepares before it waits for the previous one.
//
// In a step of few tokens a multiprocessor has a warp or two of each small kernel, and a lone warp
// takes about six cycles for an instruction. So these work out addresses and fetch weights early,
// and leave one round of loads without a branch.

#include "ops/activations.h"
#include "ops/cuda/block.cuh"
#include "ops/cuda/shared_gate.cuh"

namespace octavo::ops::cuda {

/// Zeros for a null pointer.
template <class T>
__device__ __forceinline__ T load_if_any(const T* pointer) {
  return pointer == nullptr ? T{} : __ldcg(pointer);
}

/// Eight of a vector's floats, or `usual` if there is no vector.
__device__ __forceinline__ Octet load_or(const float* vector, int column, float usual) {
  return vector == nullptr ? Octet{{usual, usual, usual, usual, usual, usual, usual, usual}}
                           : Octet::load(vector, DType::f32, column);
}

__device__ __forceinline__ Octet sum_of(Octet a, const Octet& b) {
#pragma unroll
  for (int i = 0; i < Octet::size; ++i) a[i] += b[i];
  return a;
}

/// Where a thread's octet lies in a dense matrix. A thread without one reads zeros.
struct OctetPlace {
  std::int64_t row;
  int column;
  bool exists;

  __device__ __forceinline__ uint4* in(const TensorView& matrix) const {
    const std::int64_t index = (row * matrix.shape[1] + column) / Octet::size;
    return pinned(exists && matrix.data != nullptr ? static_cast<uint4*>(matrix.data) + index
                                                   : nullptr);
  }
};

/// An octet of a `Result`, which may be absent, without its bias and its mixture.
template <DType Type>
class PendingResult {
 public:
  __device__ __forceinline__ PendingResult(const Result& result, OctetPlace place)
      : elements_(OctetPlace{place.row, place.column,
                             place.exists && !result.is_blank && result.splits == 0}
                      .in(result.elements)),
        row_scale_(pinned(place.exists && result.row_scales != nullptr
                              ? result.row_scales + place.row
                              : nullptr)),
        partials_(pinned(reinterpret_cast<const float4*>(
            result.partials + place.row * result.elements.shape[1] + place.column))),
        splits_(pinned(place.exists ? result.splits : 0)),
        split_stride_(
            pinned(static_cast<int>(result.elements.shape[0] * result.elements.shape[1] / 4))),
        column_scales_(load_or(place.exists ? result.column_scales : nullptr, place.column, 1)) {}

  __device__ __forceinline__ Octet load() const {
    float4 parts[Result::max_splits][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * Result::max_splits; ++i) {
      if (i / 2 < splits_) parts[i / 2][i % 2] = __ldcg(partials_ + i / 2 * split_stride_ + i % 2);
    }
    Octet octet = Octet::unpack(Type, load_if_any(elements_));
    const float scale = row_scale_ == nullptr ? 1 : __ldcg(row_scale_);
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) octet[i] *= scale * column_scales_[i];
#pragma unroll
    for (const auto& part : parts) octet = sum_of(octet, bits_as<Octet>(part));
    return octet;
  }

 private:
  const uint4* elements_;
  const float* row_scale_;
  const float4* partials_;
  int splits_;
  int split_stride_;
  Octet column_scales_;
};

/// The same for one that is settled, in few registers.
template <DType Type>
class PendingSettledResult {
 public:
  __device__ __forceinline__ PendingSettledResult(const Result& result, OctetPlace place)
      : elements_(place.in(result.elements)) {}

  __device__ __forceinline__ Octet load() const {
    return Octet::unpack(Type, load_if_any(elements_));
  }

 private:
  const uint4* elements_;
};

/// A `PendingResult` with its bias, if it has one. That waits in L1, to spare registers.
template <DType Type>
class PendingBiasedResult {
 public:
  __device__ __forceinline__ PendingBiasedResult(const Result& result, OctetPlace place)
      : result_(result, place),
        bias_(place.exists && result.bias != nullptr ? result.bias + place.column : nullptr) {
    if (bias_ != nullptr) prefetch_to_l1(bias_);
  }

  __device__ __forceinline__ Octet load() const {
    const Octet octet = result_.load();
    return bias_ == nullptr ? octet : sum_of(octet, Octet::load(bias_, DType::f32, 0));
  }

 private:
  PendingResult<Type> result_;
  const float* bias_;
};

/// An octet of a `Result` that is only a mixture of up to `most_choices`. See `Groups` for why the
/// routing can be read early.
template <DType Type>
class PendingMixture {
 public:
  static constexpr int most_choices = 8;

  __device__ __forceinline__ PendingMixture(const Result& result, OctetPlace place) {
    const Mixture& mixture = result.mixture;
#pragma unroll
    for (int j = 0; j < most_choices; ++j) {
      const bool exists = place.exists && j < mixture.top_k;
      const std::int64_t choice = place.row * mixture.top_k + j;
      const std::int64_t row = exists ? __ldcg(mixture.rows + choice) : -1;
      weights_[j] = exists ? __ldcg(mixture.weights + choice) : 0;
      const std::int64_t index = (row * result.elements.shape[1] + place.column) / Octet::size;
      outputs_[j] = row < 0 ? nullptr : static_cast<const uint4*>(mixture.outputs) + index;
    }
#pragma unroll
    for (const uint4*& output : outputs_) output = pinned(output);
  }

  __device__ __forceinline__ void prefetch() const {
#pragma unroll
    for (const uint4* output : outputs_) {
      if (output != nullptr && threadIdx.x % 2 == 0) prefetch_to_l2(output);
    }
  }

  /// Adds the mixture to `sum`.
  __device__ __forceinline__ Octet load(Octet sum = {}) const {
    uint4 words[most_choices];
#pragma unroll
    for (int j = 0; j < most_choices; ++j) words[j] = load_if_any(outputs_[j]);
#pragma unroll
    for (int j = 0; j < most_choices; ++j) {
      const Octet output = Octet::unpack(Type, words[j]);
#pragma unroll
      for (int i = 0; i < Octet::size; ++i) sum[i] = fmaf(weights_[j], output[i], sum[i]);
    }
    return sum;
  }

 private:
  const uint4* outputs_[most_choices];
  float weights_[most_choices];
};

/// The same with a shared expert's output. That was queued before the first grouped GEMM, and so
/// can be read early too.
template <DType Type>
class PendingSharedMixture {
 public:
  /// For the whole block, which has one row.
  __device__ __forceinline__ PendingSharedMixture(const Result& result, OctetPlace place)
      : mixture_(result, place) {
    mixture_.prefetch();  // or with many rows, memory would idle until the weight is known
    shared_ = PendingResult<Type>(result, place).load();
    const float weight = shared_weight(result, place.row);
#pragma unroll
    for (float& value : shared_.values) value *= weight;
  }

  __device__ __forceinline__ Octet load() const { return mixture_.load(shared_); }

 private:
  Octet shared_;
  PendingMixture<Type> mixture_;
};

/// And with one that `Mixture::is_shared_new`.
template <DType Type>
class PendingNewSharedMixture {
 public:
  /// For the whole block, which has one row.
  __device__ __forceinline__ PendingNewSharedMixture(const Result& result, OctetPlace place)
      : weight_(shared_weight(result, place.row)),
        shared_(place.in(result.elements)),
        mixture_(result, place) {}

  __device__ __forceinline__ Octet load() const {
    Octet shared = Octet::unpack(Type, load_if_any(shared_));
#pragma unroll
    for (float& value : shared.values) value *= weight_;
    return mixture_.load(shared);
  }

 private:
  float weight_;
  const uint4* shared_;
  PendingMixture<Type> mixture_;
};

}  // namespace octavo::ops::cuda
