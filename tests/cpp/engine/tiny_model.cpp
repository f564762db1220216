#include "engine/tiny_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/check.h"

namespace octavo::engine {

TinyModel::TinyModel(int num_kv_heads)
    : config{.vocab_size = vocab_size,
             .hidden_size = 64,
             .intermediate_size = 96,
             .num_layers = num_layers,
             .num_heads = 4,
             .num_kv_heads = num_kv_heads,
             .head_dim = 32,
             .norm_epsilon = 1e-5F,
             .qkv_bias = true,
             .qk_norm = true,
             .windows = std::vector<int>(num_layers, 0),
             .dtype = DType::f16} {
  for (int i = 0; i < config.head_dim; i += 2) {
    config.rope_inverse_frequencies.push_back(std::pow(1000.0F, -1.0F * i / config.head_dim));
  }
  const int hidden = config.hidden_size;
  const auto matrix = [&](const std::string& name, int rows, int columns) {
    add(name + ".weight", {rows, columns}, 0, 1 / std::sqrt(static_cast<float>(columns)));
  };
  const auto norm = [&](const std::string& name, int width) {
    add(name + ".weight", {width}, 1, 0.1F);
  };
  matrix("model.embed_tokens", vocab_size, hidden);
  matrix("lm_head", vocab_size, hidden);
  norm("model.norm", hidden);
  for (int layer = 0; layer < num_layers; ++layer) {
    const std::string root = concat("model.layers.", layer, '.');
    for (const char part : {'q', 'k', 'v'}) {
      const int width = (part == 'q' ? config.num_heads : num_kv_heads) * config.head_dim;
      matrix(concat(root, "self_attn.", part, "_proj"), width, hidden);
      add(concat(root, "self_attn.", part, "_proj.bias"), {width}, 0, 0.1F);
    }
    norm(root + "self_attn.q_norm", config.head_dim);
    norm(root + "self_attn.k_norm", config.head_dim);
    matrix(root + "self_attn.o_proj", hidden, config.num_heads * config.head_dim);
    norm(root + "input_layernorm", hidden);
    norm(root + "post_attention_layernorm", hidden);
    matrix(root + "mlp.gate_proj", config.intermediate_size, hidden);
    matrix(root + "mlp.up_proj", config.intermediate_size, hidden);
    matrix(root + "mlp.down_proj", hidden, config.intermediate_size);
  }
}

void TinyModel::add(const std::string& name, std::vector<std::int64_t> shape, float mean,
                    float deviation) {
  std::vector<float>& values = storage_.emplace_back(shape[0] * (shape.size() > 1 ? shape[1] : 1));
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = mean + deviation * random_bell(random_bits(0, storage_.size()), i);
  }
  checkpoint[name] = {std::as_bytes(std::span(values)), "float32", std::move(shape)};
}

std::span<float> TinyModel::values(const std::string& name) {
  const void* data = checkpoint.at(name).bytes.data();
  return *std::ranges::find_if(storage_, [&](const auto& values) { return values.data() == data; });
}

void TinyModel::quantize() {
  for (const auto& [name, stored] : model::Checkpoint(checkpoint)) {
    if (!name.ends_with("_proj.weight")) continue;
    add(name + "_scale", {stored.shape[0], 1}, 0.004F, 0.0005F);
    const std::span<float> scales = values(name + "_scale");
    std::vector<E4M3>& codes = codes_.emplace_back();
    for (const float value : values(name)) {
      codes.push_back(E4M3::from(value / scales[codes.size() / stored.shape[1]]));
    }
    checkpoint[name] = {std::as_bytes(std::span(codes)), "fp8_e4m3", stored.shape};
  }
}

EngineConfig tiny_config(Device device, DType cache_dtype) {
  return {.device = device,
          .cache_formats = std::vector<model::CacheFormat>(TinyModel::num_layers, {cache_dtype}),
          .max_model_len = 256,
          .max_num_batched_tokens = 256,
          .max_num_seqs = 16,
          .num_pages = 64};
}

Answers await(Engine& engine, std::size_t count) {
  Answers answers;
  while (count > 0) {
    const std::vector<Event> events = engine.poll(std::chrono::minutes(5));
    require<Error>(!events.empty(), "the engine has fallen silent");
    join(answers, events);
    for (const Event& event : events) count -= event.finish_reason ? 1 : 0;
  }
  return answers;
}

Answers generate(Engine& engine, const std::vector<Submission>& submissions) {
  engine.add(submissions);
  return await(engine, submissions.size());
}

}  // namespace octavo::engine
