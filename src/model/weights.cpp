#include "model/weights.h"

#include <sys/mman.h>
#include <unistd.h>

#include <initializer_list>

#include "core/check.h"
#include "core/codec.h"
#include "core/random.h"

namespace octavo::model {
namespace {

/// A stored tensor, and the block of it that this shard takes. A vector is one column.
struct Part {
  std::string name;
  std::vector<std::int64_t> shape;
  Range rows;
  Range columns = {0, 1};
};

/// Parts are stacked by rows.
using Parts = std::initializer_list<Part>;

std::int64_t total_rows(Parts parts) {
  std::int64_t rows = 0;
  for (const Part& part : parts) rows += part.rows.count;
  return rows;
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
  const auto table = [&](const std::string& name) {
    return source.matrix({from_hidden(name, config.vocab_size, {0, config.vocab_size})});
  };

  // The largest go first: a tensor is in memory twice while it loads.
  Weights weights;
  weights.embedding = table("model.embed_tokens");
  if (!config.tied_embeddings) weights.head = table("lm_head");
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

std::string describe(const std::vector<std::int64_t>& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += concat(text.empty() ? "" : ", ", size);
  return concat('[', text, ']');
}

/// The block that `part` names, as a host matrix.
TensorView find(const Checkpoint& checkpoint, const Part& part) {
  const auto found = checkpoint.find(part.name);
  require(found != checkpoint.end(), "model.load: the checkpoint has no tensor ", part.name,
          "; check that its files are complete and belong with its config.json");
  const StoredTensor& stored = found->second;
  require(stored.shape == part.shape, "model.load: ", part.name, " is ", describe(stored.shape),
          ", but the config calls for ", describe(part.shape),
          "; check that config.json belongs with these weights");
  require(stored.dtype == "float32" || stored.dtype == "float16" || stored.dtype == "bfloat16",
          "model.load: ", part.name, " is ", stored.dtype,
          "; use a checkpoint in float32, float16 or bfloat16");
  const TensorView whole =
      TensorView::dense(const_cast<std::byte*>(stored.bytes.data()), parse_dtype(stored.dtype),
                        Device::cpu(), {part.shape[0], part.shape.size() > 1 ? part.shape[1] : 1});
  const std::int64_t bytes = whole.elements() * size_of(whole.dtype);
  require(std::ssize(stored.bytes) == bytes, "model.load: ", part.name, " needs ", bytes,
          " bytes, but has ", stored.bytes.size(), "; the file is damaged, so fetch it again");
  return whole.slice(0, part.rows.begin, part.rows.count)
      .slice(1, part.columns.begin, part.columns.count);
}

/// Checks and counts the weights, and makes none.
struct Survey {
  const Checkpoint* checkpoint;
  DType matrix_dtype;
  std::size_t bytes = 0;

  std::unique_ptr<ops::Matrix> matrix(Parts parts) {
    count(parts, matrix_dtype);
    return nullptr;
  }

  device::Tensor vector(Parts parts, float /*dummy*/) {
    count(parts, DType::f32);
    return {};
  }

  void count(Parts parts, DType dtype) {
    for (const Part& part : parts) {
      if (checkpoint != nullptr) find(*checkpoint, part);
      bytes += std::int64_t{part.rows.count} * part.columns.count * size_of(dtype);
    }
  }
};

/// Puts the weights on a device.
struct Loader {
  /// That of a newly initialised Llama. Zeros would flatter a benchmark: they draw less power.
  static constexpr float dummy_deviation = 0.02F;

  const Checkpoint* checkpoint;
  const Rank& rank;
  const KeepGoing& keep_going;
  std::size_t bytes = 0;
  int matrices = 0;

  std::unique_ptr<ops::Matrix> matrix(Parts parts) {
    require<Error>(keep_going(), "model.load: interrupted");
    auto loaded = checkpoint != nullptr ? read_matrix(parts) : random_matrix(parts);
    bytes += loaded->bytes();
    ++matrices;
    return loaded;
  }

  /// Without a checkpoint, every element is `dummy`.
  device::Tensor vector(Parts parts, float dummy) {
    std::vector<float> values(total_rows(parts), dummy);
    if (checkpoint != nullptr) {
      float* next = values.data();
      for (const Part& part : parts) {
        const TensorView stored = find(*checkpoint, part);
        convert(stored.data, stored.dtype, next, DType::f32, part.rows.count);
        next += part.rows.count;
      }
      drop_pages(parts);
    }
    device::Tensor loaded(rank.driver, DType::f32, {std::ssize(values)});
    rank.driver.copy(loaded.data, values.data(), loaded.bytes(), rank.stream);
    bytes += loaded.bytes();
    return loaded;
  }

  std::unique_ptr<ops::Matrix> read_matrix(Parts parts) const {
    std::vector<TensorView> blocks;
    for (const Part& part : parts) blocks.push_back(find(*checkpoint, part));
    auto loaded = rank.ops.load_matrix(blocks);
    drop_pages(parts);
    return loaded;
  }

  /// Ranks agree on a matrix that they all hold, and differ on the shares of one that they split.
  std::unique_ptr<ops::Matrix> random_matrix(Parts parts) const {
    const Part& first = *parts.begin();
    return rank.ops.random_matrix(total_rows(parts), first.columns.count, dummy_deviation,
                                  random_bits(matrices, first.rows.begin + first.columns.begin));
  }

  /// Keeps the checkpoint from counting as resident beside the weights made from it.
  void drop_pages(Parts parts) const {
    for (const Part& part : parts) {
      const StoredTensor& stored = checkpoint->at(part.name);
      if (!stored.file_backed) continue;
      auto* begin = const_cast<std::byte*>(stored.bytes.data());
      const std::size_t lead = reinterpret_cast<std::uintptr_t>(begin) % sysconf(_SC_PAGESIZE);
      madvise(begin - lead, lead + stored.bytes.size(), MADV_DONTNEED);
    }
  }
};

}  // namespace

std::size_t survey_weights(const ModelConfig& config, const Shard& shard,
                           const Checkpoint* checkpoint) {
  Survey survey{.checkpoint = checkpoint, .matrix_dtype = config.dtype};
  return assemble(config, shard, survey).bytes;
}

Weights load_weights(const ModelConfig& config, const Rank& rank, const Checkpoint* checkpoint,
                     const KeepGoing& keep_going) {
  Loader loader{.checkpoint = checkpoint, .rank = rank, .keep_going = keep_going};
  return assemble(config, Shard(config, rank.communicator.rank(), rank.communicator.size()),
                  loader);
}

}  // namespace octavo::model
