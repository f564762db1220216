#pragma once

// How a kernel reads a GEMM's `Result`, and writes the next GEMM's `Operand`.
//
// These kernels wait on memory's latency more than on its bandwidth. So each thread asks for all of
// its part of a row before it uses any.

#include "core/integer.h"
#include "ops/activations.h"
#include "ops/cuda/block.cuh"

namespace octavo::ops::cuda {

/// One of a thread's octets of a row.
struct Slot {
  int index;  ///< among the held ones, or their count for any other
  int column;
};

/// A thread's octets of row `blockIdx.x`, which the blocks along y share. It has registers for the
/// first `Held` of them.
template <int Held>
class RowShare {
 public:
  __device__ __forceinline__ explicit RowShare(const TensorView& matrix)
      : width_(static_cast<int>(matrix.shape[1])),
        first_(static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x) * Octet::size),
        stride_(static_cast<int>(gridDim.y * blockDim.x) * Octet::size) {}

  template <class Visit>
  __device__ __forceinline__ void for_each_held(Visit visit) const {
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      if (first_ + i * stride_ < width_) visit(Slot{i, first_ + i * stride_});
    }
  }

  /// A launch that holds one octet a thread has threads for the whole row.
  template <class Visit>
  __device__ __forceinline__ void for_each_other(Visit visit) const {
    if constexpr (Held > 1) {
#pragma unroll 1
      for (int at = first_ + Held * stride_; at < width_; at += stride_) visit(Slot{Held, at});
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for_each_held(visit);
    for_each_other(visit);
  }

 private:
  int width_;
  int first_;
  int stride_;
};

/// A thread's share of a row of 16-bit elements. Making it starts the loads of the held octets.
template <int Held>
class HeldWords {
 public:
  __device__ __forceinline__ HeldWords(const RowShare<Held>& share, uint4* row) : row_(row) {
    if (row == nullptr) return;
    share.for_each_held([&](Slot slot) { held_[slot.index] = row[slot.column / Octet::size]; });
  }

  __device__ __forceinline__ uint4 get(Slot slot) const {
    if (slot.index < Held) return held_[slot.index % Held];
    return row_ == nullptr ? uint4{} : row_[slot.column / Octet::size];
  }

  __device__ __forceinline__ void set(Slot slot, uint4 words) {
    if (slot.index < Held) held_[slot.index % Held] = words;
    row_[slot.column / Octet::size] = words;
  }

 private:
  uint4* row_;
  uint4 held_[Held] = {};
};

/// One row of a `Result`, from column `first` on, without its mixture.
class RowReader {
 public:
  __device__ __forceinline__ explicit RowReader(const Result& result, int first = 0)
      : result_(result),
        first_(first),
        start_(blockIdx.x * result.elements.shape[1] + first),
        scale_(result.row_scales == nullptr ? 1 : result.row_scales[blockIdx.x]) {}

  /// Null if there are no elements to read.
  __device__ __forceinline__ uint4* words() const {
    auto* elements = static_cast<uint4*>(result_.elements.data);
    const bool is_read = elements != nullptr && !result_.is_blank && result_.partials == nullptr;
    return is_read ? elements + start_ / Octet::size : nullptr;
  }

  /// The values at `column`, from the words that lie there. Partial sums are loaded `AtOnce`.
  template <int AtOnce = Result::max_splits, bool MayHaveBias = true>
  __device__ __forceinline__ Octet finish(uint4 words, int column) const {
    Octet octet =
        result_.partials != nullptr ? sum_of_partials<AtOnce>(column) : scaled(words, column);
    if (MayHaveBias && result_.bias != nullptr) {
      const Octet bias = Octet::load(result_.bias, DType::f32, first_ + column);
#pragma unroll
      for (int i = 0; i < Octet::size; ++i) octet[i] += bias[i];
    }
    return octet;
  }

 private:
  __device__ __forceinline__ Octet scaled(uint4 words, int column) const {
    Octet octet = Octet::unpack(result_.elements.dtype, words);
    if (result_.column_scales != nullptr) {
      const Octet scales = Octet::load(result_.column_scales, DType::f32, first_ + column);
#pragma unroll
      for (int i = 0; i < Octet::size; ++i) octet[i] *= scale_ * scales[i];
    }
    return octet;
  }

  template <int AtOnce>
  __device__ __forceinline__ Octet sum_of_partials(int column) const {
    const std::int64_t stride = result_.elements.shape[0] * result_.elements.shape[1];
    Octet sum = {};
#pragma unroll 1
    for (int first = 0; first < result_.splits; first += AtOnce) {
      Octet parts[AtOnce] = {};
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) {
        if (first + i >= result_.splits) continue;
        parts[i] =
            Octet::load(result_.partials + (first + i) * stride, DType::f32, start_ + column);
      }
#pragma unroll
      for (const Octet& part : parts) {
#pragma unroll
        for (int i = 0; i < Octet::size; ++i) sum[i] += part[i];
      }
    }
    return sum;
  }

  const Result& result_;
  int first_;
  std::int64_t start_;
  float scale_;
};

/// A thread's share of a `RowReader`'s row, as a function of the slot.
template <bool MayHaveBias = true, int Held>
__device__ __forceinline__ auto read_row(const RowShare<Held>& share, const RowReader& reader) {
  return [reader, words = HeldWords(share, reader.words())](Slot slot) {
    constexpr int at_once = Held == 1 ? Result::max_splits : 1;  // as registers allow
    return reader.finish<at_once, MayHaveBias>(words.get(slot), slot.column);
  };
}

/// For a norm: stores an octet of row `blockIdx.x` in `Operand::plain`, if there is one.
template <Rounding Kind>
__device__ __forceinline__ void keep_plain(const Operand& out, int column, const Octet& x) {
  if (Kind != Rounding::none && out.plain.data != nullptr && column < out.width())
    x.store(out.plain.data, out.plain.dtype, blockIdx.x * out.width() + column);
}

/// Where `write_row` usually writes: row `blockIdx.x`.
struct OwnRow {
  template <class Visit>
  __device__ __forceinline__ void operator()(Visit visit) const {
    visit(std::int64_t{blockIdx.x});
  }
};

/// Stores `words`, which stand for one octet, in each of the rows that `targets` visits.
template <class Words, class Targets>
__device__ __forceinline__ void store_octet(const Operand& out, Slot slot, Words words,
                                            Targets targets) {
  targets([&](std::int64_t row) {
    static_cast<Words*>(out.elements.data)[(row * out.width() + slot.column) / Octet::size] = words;
  });
}

/// `write_row` with `Rounding::per_row`, for threads that know their largest magnitude.
template <int Held, class Compute, class Targets>
__device__ __forceinline__ void write_row_with_peak(const RowShare<Held>& share, const Operand& out,
                                                    float peak, Compute compute, Targets targets) {
  const float scale = scale_for_peak(reduce_block(peak, Max{}));
  if (threadIdx.x == 0) targets([&](std::int64_t row) { out.scales[row] = scale; });
  share.for_each(
      [&](Slot slot) { store_octet(out, slot, codes_of(compute(slot), scale), targets); });
}

/// Fills each of the rows that `targets` visits with `compute(slot)`, which may be asked twice.
/// With `Rounding::per_row`, one block must have the whole row.
template <Rounding Kind, int Held, class Compute, class Targets = OwnRow>
__device__ __forceinline__ void write_row(const RowShare<Held>& share, const Operand& out,
                                          Compute compute, Targets targets = {}) {
  const auto store_codes = [&](Slot slot, const Octet& octet, float scale) {
    store_octet(out, slot, codes_of(octet, scale), targets);
  };

  if constexpr (Kind == Rounding::none) {
    share.for_each([&](Slot slot) {
      store_octet(out, slot, compute(slot).pack(out.elements.dtype), targets);
    });
  } else if constexpr (Kind == Rounding::fixed) {
    share.for_each([&](Slot slot) { store_codes(slot, compute(slot), out.format.fixed_scale); });
  } else if constexpr (Kind == Rounding::per_group) {
    share.for_each([&](Slot slot) {  // half a warp takes a group
      constexpr int lanes = group_columns / Octet::size;
      const int start = slot.column / group_columns * group_columns;
      const int present = min((static_cast<int>(out.width()) - start) / Octet::size, lanes);
      const unsigned mask = ((1U << present) - 1) << (threadIdx.x & lanes);
      const Octet octet = compute(slot);
      const float scale = scale_for_peak(peak_of_lanes(octet.peak(), mask));
      store_codes(slot, octet, scale);
      if (slot.column != start) return;
      float* scales = out.scales + start / group_columns * out.scale_stride();
      targets([&](std::int64_t row) { scales[row] = scale; });
    });
  } else {
    Octet held[Held];
    float peak = 0;
    share.for_each_held([&](Slot slot) {
      held[slot.index] = compute(slot);
      peak = max(peak, held[slot.index].peak());
    });
    share.for_each_other([&](Slot slot) { peak = max(peak, compute(slot).peak()); });
    const auto again = [&](Slot slot) {
      return slot.index < Held ? held[slot.index % Held] : compute(slot);
    };
    write_row_with_peak(share, out, peak, again, targets);
  }
}

}  // namespace octavo::ops::cuda
