#include "model/kv_bounds.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "core/check.h"
#include "core/codec.h"

namespace octavo::model {
namespace {

std::vector<float> whole_vector(const Checkpoint& checkpoint, const std::string& name, int size) {
  return read_vector(checkpoint, {name, {size}, {0, size}});
}

/// The bound of each channel of the K or V projection called `name`, after a norm with `gains`.
std::vector<float> channel_bounds(const ModelConfig& config, const Checkpoint& checkpoint,
                                  const std::string& name, const std::vector<float>& gains) {
  const int width = config.num_kv_heads * config.head_dim;
  const int hidden = config.hidden_size;
  const Part part{name + ".weight", {width, hidden}, {0, width}, {0, hidden}};
  const TensorView weights = find_weight(checkpoint, part);
  const auto scales = weights.dtype == DType::e4m3 ? read_weight_scales(checkpoint, part)
                                                   : std::vector<float>(width, 1);
  const std::int64_t groups = std::ssize(scales) / width;
  auto bounds =
      config.qkv_bias ? whole_vector(checkpoint, name + ".bias", width) : std::vector<float>(width);
#pragma omp parallel for
  for (int row = 0; row < width; ++row) {
    std::vector<float> values(hidden);
    convert(weights.select(0, row).data, weights.dtype, values.data(), DType::f32, hidden);
    float squares = 0;
    for (int i = 0; i < hidden; ++i) {
      const float scale = scales[row * groups + (groups > 1 ? i / ops::group_columns : 0)];
      const float term = values[i] * scale * gains[i];
      squares += term * term;
    }
    bounds[row] = std::abs(bounds[row]) + std::sqrt(squares * static_cast<float>(hidden));
  }
  drop_pages(checkpoint.at(part.name));
  return bounds;
}

/// A normed head is at most √head_dim long before its gains.
float normed_key_bound(const std::vector<float>& gains) {
  const auto [least, most] = std::ranges::minmax(gains);
  return std::max(-least, most) * std::sqrt(static_cast<float>(gains.size()));
}

PerHead layer_bounds(const ModelConfig& config, const Checkpoint& checkpoint, int layer) {
  const std::string root = concat("model.layers.", layer, '.');
  const auto gains = whole_vector(checkpoint, root + "input_layernorm.weight", config.hidden_size);
  const int dim = config.head_dim;
  PerHead bounds{.k = std::vector<float>(config.num_kv_heads),
                 .v = std::vector<float>(config.num_kv_heads)};

  const auto values = channel_bounds(config, checkpoint, root + "self_attn.v_proj", gains);
  for (int i = 0; i < std::ssize(values); ++i) {
    bounds.v[i / dim] = std::max(bounds.v[i / dim], values[i]);
  }
  if (config.qk_norm) {
    std::ranges::fill(bounds.k, normed_key_bound(whole_vector(
                                    checkpoint, root + "self_attn.k_norm.weight", dim)));
  } else {
    const auto keys = channel_bounds(config, checkpoint, root + "self_attn.k_proj", gains);
    for (int i = 0; i < std::ssize(keys); ++i) {
      bounds.k[i / dim] = std::hypot(bounds.k[i / dim], keys[i]);
    }
  }
  for (float& bound : bounds.k) bound *= std::abs(config.rope_attention_factor);
  return bounds;
}

}  // namespace

std::vector<PerHead> kv_bounds(const ModelConfig& config, const Checkpoint& checkpoint) {
  validate(config);
  std::vector<PerHead> bounds;
  bounds.reserve(config.num_layers);
  for (int layer = 0; layer < config.num_layers; ++layer) {
    bounds.push_back(layer_bounds(config, checkpoint, layer));
  }
  return bounds;
}

}  // namespace octavo::model
