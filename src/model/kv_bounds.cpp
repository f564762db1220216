#include "model/kv_bounds.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/check.h"
#include "core/codec.h"
#include "model/stored_matrix.h"
#include "model/stored_narrow_matrix.h"
#include "model/weights.h"

namespace octavo::model {
namespace {

using Floats = std::vector<float>;

/// For each row of a matrix's share, the squared length of (the row × `gains`). `read` is as in
/// `ops::RowSource`, and `widen(row, its bytes, weights)` gives a row's real weights.
template <class Read, class Widen>
Floats measure_rows(std::int64_t rows, std::int64_t row_bytes, const Floats& gains,
                    const Read& read, const Widen& widen) {
  constexpr std::int64_t slab_rows = 1024;
  std::vector<std::byte> slab(std::min(slab_rows, rows) * row_bytes);
  Floats squares(rows);
  for (std::int64_t first = 0; first < rows; first += slab_rows) {
    const std::int64_t count = std::min(slab_rows, rows - first);
    read(first, count, slab.data());
#pragma omp parallel for
    for (std::int64_t row = 0; row < count; ++row) {
      Floats weights(gains.size());
      widen(first + row, &slab[row * row_bytes], weights);
      float sum = 0;
      for (std::size_t i = 0; i < gains.size(); ++i) {
        const float term = weights[i] * gains[i];
        sum += term * term;
      }
      squares[first + row] = sum;
    }
  }
  return squares;
}

Floats squared_lengths(const Checkpoint& checkpoint, const WeightSpec& spec, const Layout& layout,
                       const Floats& gains) {
  const ops::MatrixShape shape = layout.shape();
  if (spec.packing) {
    const StoredNarrowMatrix stored(checkpoint, spec, layout);
    return measure_rows(
        shape.rows, stored.format().row().bytes, gains,
        [&](std::int64_t first, std::int64_t count, void* to) { stored.read(first, count, to); },
        [&](std::int64_t /*row*/, const std::byte* bytes, Floats& weights) {
          stored.format().widen(bytes, 0, weights);
        });
  }
  const StoredMatrix stored(checkpoint, spec, layout);
  const DType dtype = stored.dtype();
  const ops::WeightFormat format = dtype == DType::e4m3
                                       ? stored.fp8_format()
                                       : ops::WeightFormat{.scales = Floats(shape.rows, 1)};
  const bool has_groups = format.groups(shape) > 1;
  return measure_rows(
      shape.rows, shape.columns * size_of(dtype), gains,
      [&](std::int64_t first, std::int64_t count, void* to) {
        stored.read(first, count, dtype, to);
      },
      [&](std::int64_t row, const std::byte* bytes, Floats& weights) {
        convert(bytes, dtype, weights.data(), DType::f32, shape.columns);
        const float* scales = format.scales_of(shape, row);
        for (int i = 0; i < shape.columns; ++i) {
          weights[i] *= scales[has_groups ? i / ops::group_columns : 0];
        }
      });
}

/// Gains under which a norm's output bounds the residual, in a model whose blocks end in norms.
///
/// The residual is a sum of terms, each a vector at most √hidden_size long times some gains g. For
/// a row of weights w, Cauchy-Schwarz gives Σ |w × g| ≤ |w × √(Σ s × Σ g² / s)| with any positive
/// s for each term. That is tightest where s follows the size of g.
class ResidualBound {
 public:
  ResidualBound(const ModelSpec& model, const Checkpoint& checkpoint)
      : model_(model), checkpoint_(checkpoint), squares_(model.hidden_size) {
    const int hidden = model.hidden_size;
    const float longest = std::ranges::max(
        squared_lengths(checkpoint, model.embedding.table, table_layout(model), Floats(hidden, 1)));
    add(Floats(hidden, std::sqrt(longest / hidden)), model.embedding.factor);
  }

  /// Before the layer `index`, which must not be less than in the last call.
  Floats gains_before(int index) {
    for (; layers_ < index; ++layers_) {
      const LayerSpec& layer = model_.layers[layers_];
      for (const VectorSpec* after : {&layer.after_mixer, &layer.after_feed}) {
        require(*after && !layer.inlet && !layer.scale,
                "model: no norm bounds the keys and values of layer ", index,
                "; run `octavo calibrate`, and pass its file as kv_scales");
        add(read_vector(checkpoint_, *after, {{model_.hidden_size}}), model_.residual_factor);
      }
    }
    Floats gains = squares_;
    for (float& gain : gains) gain = std::sqrt(sizes_ * gain);
    return gains;
  }

 private:
  void add(const Floats& gains, float factor) {
    const float size =
        std::sqrt(std::inner_product(gains.begin(), gains.end(), gains.begin(), 0.0F));
    if (size == 0) return;
    sizes_ += factor * size;
    for (std::size_t i = 0; i < gains.size(); ++i)
      squares_[i] += factor * gains[i] * gains[i] / size;
  }

  const ModelSpec& model_;
  const Checkpoint& checkpoint_;
  Floats squares_;   ///< Σ g² / s
  float sizes_ = 0;  ///< Σ s
  int layers_ = 0;   ///< whose blocks are among the terms
};

/// The bound of each channel of K and then of V, after a norm with `gains`.
Floats channel_bounds(const AttentionSpec& spec, const Checkpoint& checkpoint,
                      const Floats& gains) {
  const auto hidden = static_cast<int>(gains.size());
  const Section kv{spec.kv_heads * spec.head_dim};
  const Section skipped{.rows = spec.heads * spec.head_dim, .share = {}};
  const Layout layout{
      .sections = spec.is_gated ? Sections{skipped, skipped, kv, kv} : Sections{skipped, kv, kv},
      .columns = hidden};
  Floats bounds = squared_lengths(checkpoint, spec.qkv, layout, gains);
  const Floats bias = spec.qkv_bias ? read_vector(checkpoint, spec.qkv_bias, layout.sections)
                                    : Floats(bounds.size());
  for (std::size_t i = 0; i < bounds.size(); ++i) {
    bounds[i] = std::abs(bias[i]) + std::sqrt(bounds[i] * static_cast<float>(hidden));
  }
  return bounds;
}

/// Before its gains, a head is at most as long as all that one norm covers.
Floats normed_key_bounds(const AttentionSpec& spec, const Checkpoint& checkpoint) {
  const int width = spec.head_dim * (spec.norms_span_heads ? spec.kv_heads : 1);
  const Floats gains = read_vector(checkpoint, spec.k_norm, {{width}});
  Floats bounds(spec.kv_heads);
  for (int i = 0; i < spec.kv_heads * spec.head_dim; ++i) {
    float& bound = bounds[i / spec.head_dim];
    bound = std::max(bound, std::abs(gains[i % width]) * std::sqrt(static_cast<float>(width)));
  }
  return bounds;
}

PerHead layer_bounds(const AttentionSpec& spec, const RopeSpec& rope, const Checkpoint& checkpoint,
                     const Floats& gains) {
  const int width = spec.kv_heads * spec.head_dim;
  const bool are_both_normed = spec.k_norm && spec.norms_values;
  const Floats channels =
      are_both_normed ? Floats(2 * width) : channel_bounds(spec, checkpoint, gains);
  PerHead bounds{.k = Floats(spec.kv_heads), .v = Floats(spec.kv_heads)};
  for (int i = 0; i < width; ++i) {
    const int head = i / spec.head_dim;
    bounds.k[head] = std::hypot(bounds.k[head], channels[i]);
    bounds.v[head] = std::max(bounds.v[head], channels[width + i]);
  }
  if (spec.norms_values)
    bounds.v.assign(spec.kv_heads, std::sqrt(static_cast<float>(spec.head_dim)));
  if (spec.k_norm) bounds.k = normed_key_bounds(spec, checkpoint);
  const bool all_turn = std::ssize(rope.inverse_frequencies) == rope.head_dim / 2;
  for (float& bound : bounds.k) bound *= std::max(rope.attention_factor, all_turn ? 0.0F : 1.0F);
  return bounds;
}

}  // namespace

std::vector<PerHead> kv_bounds(const ModelSpec& model, const Checkpoint& checkpoint) {
  validate(model);
  std::optional<ResidualBound> residual;
  std::vector<PerHead> bounds;
  for (const LayerSpec& layer : model.layers) {
    if (shares_kv(layer.mixer)) break;
    const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
    if (attention == nullptr) {
      bounds.emplace_back();
      continue;
    }
    if (!layer.before_mixer && !residual) residual.emplace(model, checkpoint);
    const Floats gains = layer.before_mixer
                             ? read_vector(checkpoint, layer.before_mixer, {{model.hidden_size}})
                             : residual->gains_before(static_cast<int>(bounds.size()));
    bounds.push_back(layer_bounds(*attention, model.ropes[attention->rope], checkpoint, gains));
  }
  return bounds;
}

}  // namespace octavo::model
