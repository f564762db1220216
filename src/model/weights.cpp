#include "model/weights.h"

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "core/check.h"
#include "core/integer.h"
#include "core/random.h"

namespace octavo::model {
namespace {

/// Parts are stacked by rows.
using Parts = std::initializer_list<Part>;

std::int64_t total_rows(Parts parts) {
  std::int64_t rows = 0;
  for (const Part& part : parts) rows += part.rows.count;
  return rows;
}

/// What a matrix is for, which decides whether it may be FP8.
enum class Use : std::uint8_t {
  embedding,  ///< never
  head,       ///< only if it is stored so, and its input is not rounded
  layer,
};

/// That of a newly initialised Llama. Zeros would flatter a benchmark: they draw less power.
constexpr float dummy_deviation = 0.02F;
/// Of random FP8 codes: `random_bell` then just fills their range.
constexpr float dummy_code_deviation = 128;

std::optional<ops::Fp8Format> random_format(const ModelConfig& config, Parts parts, Use use) {
  if (!config.quantize || use != Use::layer) return std::nullopt;
  const int columns = parts.begin()->columns.count;
  const bool has_groups = config.rounding == ops::Rounding::per_group;
  const int groups = has_groups ? ceil_div(columns, ops::group_columns) : 1;
  return {
      {.scales = std::vector(total_rows(parts) * groups, dummy_deviation / dummy_code_deviation),
       .rounding = config.rounding,
       .input_scale = 1.0F / 32}};
}

/// Fused parts keep their own scales, row by row. They have one input, so its scale is the largest.
std::optional<ops::Fp8Format> stored_format(const ModelConfig& config, const Checkpoint& checkpoint,
                                            Parts parts, Use use) {
  const Part& first = *parts.begin();
  const auto is_fp8 = [&](const Part& part) {
    return (use == Use::embedding ? find : find_weight)(checkpoint, part).dtype == DType::e4m3;
  };
  const auto require_alike = [&](bool are_alike, const Part& part) {
    require(are_alike, "model.load: ", first.name, " and ", part.name, " are multiplied together, ",
            "but not quantised alike; use a checkpoint in which they are");
  };
  for (const Part& part : parts) require_alike(is_fp8(part) == is_fp8(first), part);

  ops::Fp8Format format{.rounding = use == Use::layer ? config.rounding : ops::Rounding::none};
  if (!is_fp8(first)) {
    return config.quantize && use == Use::layer ? std::optional(format) : std::nullopt;
  }
  float input_scale = 0;
  std::size_t rows = 0;
  for (const Part& part : parts) {
    const std::vector<float> scales = read_weight_scales(checkpoint, part);
    format.scales.insert(format.scales.end(), scales.begin(), scales.end());
    rows += part.rows.count;
    require_alike(format.scales.size() == scales.size() / part.rows.count * rows, part);
    if (format.rounding == ops::Rounding::fixed) {
      format.input_scale = input_scale = std::max(input_scale, read_input_scale(checkpoint, part));
    }
  }
  return format;
}

/// Nothing for a 16-bit matrix.
std::optional<ops::Fp8Format> format_of(const ModelConfig& config, const Checkpoint* checkpoint,
                                        Parts parts, Use use) {
  return checkpoint != nullptr ? stored_format(config, *checkpoint, parts, use)
                               : random_format(config, parts, use);
}

/// Names every weight of the model, and asks `source` for each.
template <class Source>
Weights assemble(const ModelConfig& config, const Shard& shard, Source& source) {
  const int hidden = config.hidden_size;
  const int q_width = config.num_heads * config.head_dim;
  const int kv_width = config.num_kv_heads * config.head_dim;
  const int mlp_width = config.intermediate_size;
  const Range q = shard.heads * config.head_dim;
  const Range kv = shard.kv_heads * config.head_dim;

  const auto norm = [&](const std::string& name, int width) {
    return source.vector({{name + ".weight", {width}, {0, width}}}, 1.0F);
  };
  const auto bias = [](const std::string& name, int width, Range share) {
    return Part{name + ".bias", {width}, share};
  };
  const auto from_hidden = [&](const std::string& name, int width, Range share) {
    return Part{name + ".weight", {width, hidden}, share, {0, hidden}};
  };
  const auto to_hidden = [&](const std::string& name, int width, Range share) {
    return Part{name + ".weight", {hidden, width}, {0, hidden}, share};
  };
  const auto table = [&](const std::string& name, Use use) {
    return source.matrix({from_hidden(name, config.vocab_size, {0, config.vocab_size})}, use);
  };

  // The largest go first: a tensor is in memory twice while it loads.
  Weights weights;
  if (shard.has_tables) weights.embedding = table("model.embed_tokens", Use::embedding);
  if (shard.has_tables && !config.tied_embeddings) weights.head = table("lm_head", Use::head);
  for (int index = 0; index < config.num_layers; ++index) {
    const std::string root = concat("model.layers.", index, '.');
    const std::string attention = root + "self_attn.";
    LayerWeights& layer = weights.layers.emplace_back();
    layer.attention_norm = norm(root + "input_layernorm", hidden);
    layer.qkv = source.matrix({from_hidden(attention + "q_proj", q_width, q),
                               from_hidden(attention + "k_proj", kv_width, kv),
                               from_hidden(attention + "v_proj", kv_width, kv)});
    if (config.qkv_bias) {
      layer.qkv_bias = source.vector(
          {bias(attention + "q_proj", q_width, q), bias(attention + "k_proj", kv_width, kv),
           bias(attention + "v_proj", kv_width, kv)},
          0.0F);
    }
    if (config.qk_norm) {
      layer.q_norm = norm(attention + "q_norm", config.head_dim);
      layer.k_norm = norm(attention + "k_norm", config.head_dim);
    }
    layer.attention_out = source.matrix({to_hidden(attention + "o_proj", q_width, q)});
    layer.mlp_norm = norm(root + "post_attention_layernorm", hidden);
    layer.gate_up = source.matrix({from_hidden(root + "mlp.gate_proj", mlp_width, shard.channels),
                                   from_hidden(root + "mlp.up_proj", mlp_width, shard.channels)});
    layer.down = source.matrix({to_hidden(root + "mlp.down_proj", mlp_width, shard.channels)});
  }
  weights.final_norm = norm("model.norm", hidden);
  weights.bytes = source.bytes;
  return weights;
}

/// Checks and counts the weights, and makes none.
struct Survey {
  const ModelConfig& config;
  const Checkpoint* checkpoint;
  std::size_t bytes = 0;

  std::unique_ptr<ops::Matrix> matrix(Parts parts, Use use = Use::layer) {
    const auto fp8 = format_of(config, checkpoint, parts, use);
    const std::int64_t rows = total_rows(parts);
    bytes += rows * parts.begin()->columns.count * size_of(fp8 ? DType::e4m3 : config.dtype);
    if (fp8) bytes += std::max<std::size_t>(rows, fp8->scales.size()) * sizeof(float);
    return nullptr;
  }

  device::Tensor vector(Parts parts, float /*dummy*/) {
    for (const Part& part : parts) {
      if (checkpoint != nullptr) find(*checkpoint, part);
    }
    bytes += total_rows(parts) * sizeof(float);
    return {};
  }
};

/// Puts the weights on a device.
struct Loader {
  const ModelConfig& config;
  const Checkpoint* checkpoint;
  const Rank& rank;
  const KeepGoing& keep_going;
  std::size_t bytes = 0;
  int matrices = 0;

  std::unique_ptr<ops::Matrix> matrix(Parts parts, Use use = Use::layer) {
    require<Error>(keep_going(), "model.load: interrupted");
    const auto fp8 = format_of(config, checkpoint, parts, use);
    auto loaded = checkpoint != nullptr ? read_matrix(parts, fp8) : random_matrix(parts, fp8);
    bytes += loaded->bytes();
    ++matrices;
    return loaded;
  }

  /// Without a checkpoint, every element is `dummy`.
  device::Tensor vector(Parts parts, float dummy) {
    std::vector<float> values(total_rows(parts), dummy);
    if (checkpoint != nullptr) {
      auto next = values.begin();
      for (const Part& part : parts) {
        next = std::ranges::copy(read_vector(*checkpoint, part), next).out;
        drop_pages(checkpoint->at(part.name));
      }
    }
    device::Tensor loaded(rank.driver, DType::f32, {std::ssize(values)});
    rank.driver.copy(loaded.data, values.data(), loaded.bytes(), rank.stream);
    bytes += loaded.bytes();
    return loaded;
  }

  std::unique_ptr<ops::Matrix> read_matrix(Parts parts,
                                           const std::optional<ops::Fp8Format>& fp8) const {
    std::vector<TensorView> blocks;
    for (const Part& part : parts) blocks.push_back(find_weight(*checkpoint, part));
    auto loaded = rank.ops.load_matrix(blocks, fp8);
    for (const Part& part : parts) drop_pages(checkpoint->at(part.name));
    return loaded;
  }

  /// Ranks differ on their shares of a matrix.
  std::unique_ptr<ops::Matrix> random_matrix(Parts parts,
                                             const std::optional<ops::Fp8Format>& fp8) const {
    const Part& first = *parts.begin();
    return rank.ops.random_matrix(
        total_rows(parts), first.columns.count, fp8 ? dummy_code_deviation : dummy_deviation,
        random_bits(matrices, first.rows.begin + first.columns.begin), fp8);
  }
};

}  // namespace

std::size_t survey_weights(const ModelConfig& config, const Shard& shard,
                           const Checkpoint* checkpoint) {
  Survey survey{.config = config, .checkpoint = checkpoint};
  return assemble(config, shard, survey).bytes;
}

Weights load_weights(const ModelConfig& config, const Rank& rank, const Checkpoint* checkpoint,
                     const KeepGoing& keep_going) {
  Loader loader{.config = config, .checkpoint = checkpoint, .rank = rank, .keep_going = keep_going};
  return assemble(config, Shard(config, rank.communicator.rank(), rank.communicator.size()),
                  loader);
}

}  // namespace octavo::model
