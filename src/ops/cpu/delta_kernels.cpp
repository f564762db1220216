// The delta rule's convolution and recurrence. Compiled once for each instruction set.

#include <algorithm>
#include <cmath>

#include "device/cpu/simd_codec.h"
#include "ops/cpu/delta.h"

namespace octavo::ops::cpu {
OCTAVO_SIMD_BEGIN
namespace {

using simd::Floats;
using simd::lanes;
using simd::load;
using simd::store;

/// Scales a head to the length `factor`.
void set_length(float* head, int width, float factor) {
  Floats squares = {};
  for (int i = 0; i < width; i += lanes) {
    const Floats x = load(head + i, width - i);
    squares = simd::fma(x, x, squares);
  }
  factor /= std::sqrt(simd::sum_of(squares) + DeltaRule::length_epsilon);
  for (int i = 0; i < width; i += lanes)
    store(load(head + i, width - i) * factor, head + i, width - i);
}

void convolve(const DeltaRule& args, const float* const* inputs, float* out) {
  const DeltaShape& shape = args.shape;
  const int width = shape.channels();
  for (int i = 0; i < width; i += lanes) {
    Floats sum = {};
    for (int tap = 0; tap < shape.taps; ++tap) {
      const Floats input = inputs[tap] != nullptr ? load(inputs[tap] + i, width - i) : Floats{};
      sum = simd::fma(input, load(row_of(args.convolution, tap) + i, width - i), sum);
    }
    store(sum / (1 + simd::exp2(sum * -simd::log2_e)), out + i, width - i);
  }
  const float query_length = 1 / std::sqrt(static_cast<float>(shape.key_dim));
  for (int head = 0; head < 2 * shape.key_heads; ++head, out += shape.key_dim) {
    set_length(out, shape.key_dim, head < shape.key_heads ? query_length : 1);
  }
}

/// What one token does to one head's state.
struct Step {
  const float* q;
  const float* k;
  const float* v;
  float decay;
  float strength;  ///< of the write: sigmoid(b)
};

Step step_of(const DeltaRule& args, const TensorView& qkv, std::int64_t row, int head) {
  const DeltaShape& shape = args.shape;
  const std::int64_t key_head = head / (shape.value_heads / shape.key_heads);
  const float* own = row_of(qkv, row);
  const float b = row_of(args.ba.elements, row)[head];
  const float a =
      row_of(args.ba.elements, row)[shape.value_heads + head] + args.step_bias.as<float>()[head];
  const float softplus = std::max(a, 0.0F) + std::log1p(std::exp(-std::abs(a)));
  return {.q = own + key_head * shape.key_dim,
          .k = own + shape.key_width() + key_head * shape.key_dim,
          .v = own + std::int64_t{2} * shape.key_width() + std::int64_t{head} * shape.value_dim,
          .decay = std::exp(-std::exp(args.log_rates.as<float>()[head]) * softplus),
          .strength = 1 / (1 + std::exp(-b))};
}

/// Some columns of a head's state. Columns do not mix, so a strip goes through a whole chunk alone,
/// and stays in the first-level cache meanwhile.
class Strip {
 public:
  /// Enough sums side by side to hide the latency of each.
  static constexpr int vectors = 4;
  static constexpr int most_columns = vectors * lanes;

  /// `state` is [key_dim, value_dim], or null for zeros.
  Strip(const DeltaShape& shape, int first_column, const float* state)
      : height_(shape.key_dim), stride_(shape.value_dim), first_(first_column) {
    for (int i = 0; i < height_; ++i) {
      for (int j = 0; j < vectors; ++j) {
        rows_[i][j] = state != nullptr ? read(state + i * stride_, j) : Floats{};
      }
    }
  }

  /// Writes the strip's columns of qᵀS to `out`, and of the change to `noted` unless that is null.
  /// Both are the whole head's.
  void advance(const Step& step, float* out, float* noted) {
    Floats change[vectors] = {};
    for (int i = 0; i < height_; ++i) {
      OCTAVO_UNROLL
      for (int j = 0; j < vectors; ++j)
        change[j] = simd::fma(rows_[i][j], simd::splat(step.k[i]), change[j]);
    }
    OCTAVO_UNROLL
    for (int j = 0; j < vectors; ++j)
      change[j] = (read(step.v, j) - change[j] * step.decay) * step.strength;
    Floats sums[vectors] = {};
    for (int i = 0; i < height_; ++i) {
      const Floats k = simd::splat(step.k[i]);
      const Floats q = simd::splat(step.q[i]);
      OCTAVO_UNROLL
      for (int j = 0; j < vectors; ++j) {
        rows_[i][j] = simd::fma(k, change[j], rows_[i][j] * step.decay);
        sums[j] = simd::fma(rows_[i][j], q, sums[j]);
      }
    }
    OCTAVO_UNROLL
    for (int j = 0; j < vectors; ++j) write(sums[j], out, j);
    for (int j = 0; j < vectors && noted != nullptr; ++j) write(change[j], noted, j);
  }

  /// Does to the state what `advance` did, to the bit.
  void replay(const DeltaDraft<const float>& draft) {
    for (int j = 0; j < vectors; ++j) {
      const Floats change = read(draft.change, j);
      for (int i = 0; i < height_; ++i) {
        rows_[i][j] = simd::fma(simd::splat(draft.key[i]), change, rows_[i][j] * *draft.decay);
      }
    }
  }

  void save(float* state) const {
    for (int i = 0; i < height_; ++i) {
      for (int j = 0; j < vectors; ++j) write(rows_[i][j], state + i * stride_, j);
    }
  }

 private:
  // A vector of the strip in a row of value_dim, which may end before it.
  Floats read(const float* row, int vector) const {
    const int column = first_ + vector * lanes;
    return column < stride_ ? load(row + column, stride_ - column) : Floats{};
  }
  void write(Floats x, float* row, int vector) const {
    const int column = first_ + vector * lanes;
    if (column < stride_) store(x, row + column, stride_ - column);
  }

  int height_;
  std::int64_t stride_;
  int first_;
  Floats rows_[max_delta_head_dim][vectors];
};

void recur(const DeltaRule& args, const TensorView& qkv, const DeltaChunk& chunk, int head) {
  const DeltaShape& shape = args.shape;
  const std::int64_t column = std::int64_t{head} * shape.value_dim;
  const std::int64_t state = column * shape.key_dim;
  const std::int64_t first_draft = chunk.first_row + chunk.count - chunk.drafts;
  for (int first = 0; first < shape.value_dim; first += Strip::most_columns) {
    Strip strip(shape, first, chunk.before != nullptr ? chunk.before + state : nullptr);
    const auto advance = [&](std::int64_t row, float* noted) {
      strip.advance(step_of(args, qkv, row, head), row_of(args.out, row) + column, noted);
    };
    for (int i = 0; i < chunk.accepted; ++i) strip.replay({shape, i, head, chunk.before});
    for (std::int64_t row = chunk.first_row; row < first_draft; ++row) advance(row, nullptr);
    strip.save(chunk.after + state);
    for (int i = 0; i < chunk.drafts; ++i) {
      advance(first_draft + i, DeltaDraft(shape, i, head, chunk.after).change);
    }
  }
  // Only now has every strip read the old drafts' keys and decays.
  for (int i = 0; i < chunk.drafts; ++i) {
    const Step step = step_of(args, qkv, first_draft + i, head);
    const DeltaDraft draft(shape, i, head, chunk.after);
    std::copy_n(step.k, shape.key_dim, draft.key);
    *draft.decay = step.decay;
  }
}

}  // namespace

constexpr DeltaKernels delta_kernels = {.convolve = convolve, .recur = recur};

OCTAVO_SIMD_END
}  // namespace octavo::ops::cpu

OCTAVO_EXPORT_KERNELS(ops::cpu::DeltaKernels, ops::cpu::delta_kernels)
