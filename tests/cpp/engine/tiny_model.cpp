#include "engine/tiny_model.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/check.h"

namespace octavo::engine {

namespace {

constexpr int hidden = 64;
constexpr int heads = 4;
constexpr int channels = 96;

}  // namespace

struct TinyModel::Memory final : model::Storage {
  void read(std::int64_t offset, std::span<std::byte> target) const override {
    require<Error>(offset + target.size() <= bytes.size(), "a read runs past its tensor");
    std::copy_n(bytes.begin() + offset, target.size(), target.begin());
  }
  void check_unchanged() const override {}

  std::vector<std::byte> bytes;
};

TinyModel::TinyModel(int num_kv_heads)
    : spec{.vocab_size = vocab_size,
           .hidden_size = hidden,
           .dtype = DType::f16,
           .norm_epsilon = 1e-5F,
           .ropes = {{.head_dim = head_dim, .max_positions = 1 << 20}}} {
  for (int i = 0; i < head_dim; i += 2) {
    spec.ropes[0].inverse_frequencies.push_back(std::pow(1000.0F, -1.0F * i / head_dim));
  }
  spec.embedding.table.tensors = {add_matrix("embedding", {vocab_size, hidden})};
  spec.head.table = {.tensors = {add_matrix("head", {vocab_size, hidden})}};
  spec.head.norm = add_norm("norm", hidden);
  for (int layer = 0; layer < num_layers; ++layer) {
    spec.layers.push_back(add_layer(concat(layer, '.'), num_kv_heads));
  }
}

model::LayerSpec TinyModel::add_layer(const std::string& root, int num_kv_heads) {
  model::AttentionSpec attention{.heads = heads, .kv_heads = num_kv_heads, .head_dim = head_dim};
  for (const char part : {'q', 'k', 'v'}) {
    const int width = (part == 'q' ? heads : num_kv_heads) * head_dim;
    attention.qkv.tensors.push_back(add_matrix(root + part, {width, hidden}));
    attention.qkv_bias.tensors.push_back(add(root + part + "_bias", {width}, 0, 0.1F));
  }
  attention.q_norm = add_norm(root + "q_norm", head_dim);
  attention.k_norm = add_norm(root + "k_norm", head_dim);
  attention.out.tensors = {add_matrix(root + "out", {hidden, heads * head_dim})};
  return {.before_mixer = add_norm(root + "before_mixer", hidden),
          .mixer = attention,
          .before_feed = add_norm(root + "before_feed", hidden),
          .feed = model::MlpSpec{.channels = channels,
                                 .gate_up = {{add_matrix(root + "gate", {channels, hidden}),
                                              add_matrix(root + "up", {channels, hidden})}},
                                 .down = {{add_matrix(root + "down", {hidden, channels})}}}};
}

void TinyModel::make_recurrent(int layer) {
  const ops::DeltaShape shape{
      .key_heads = 2, .value_heads = 4, .key_dim = 16, .value_dim = 8, .taps = 4};
  const std::string root = concat(layer, ".delta.");
  spec.layers[layer].mixer = model::DeltaSpec{
      .shape = shape,
      .qkvz = {{add_matrix(root + "qkvz", {shape.channels() + shape.value_width(), hidden})}},
      .ba = {{add_matrix(root + "ba", {2 * shape.value_heads, hidden})}},
      .convolution = {{add(root + "convolution", {shape.channels(), 1, shape.taps}, 0, 0.5F)}},
      .log_rates = {{add(root + "log_rates", {shape.value_heads}, -6, 1)}},
      .step_bias = {{add(root + "step_bias", {shape.value_heads}, 0, 1)}},
      .norm = add_norm(root + "norm", shape.value_dim),
      .out = {{add_matrix(root + "out", {hidden, shape.value_width()})}}};
}

void TinyModel::add_experts() {
  constexpr int experts = 8;
  constexpr int width = 128;
  for (int layer = 1; layer < num_layers; ++layer) {
    const auto stack = [&](const char* name, int rows, int columns) {
      return model::WeightSpec{
          .tensors = {add_matrix(concat(layer, name), {experts, rows, columns})},
          .is_stacked = true};
    };
    model::FeedSpec& feed = spec.layers[layer].feed;
    feed = model::ExpertsSpec{.experts = experts,
                              .channels = width,
                              .rule = {.top_k = 2, .renormalizes = true},
                              .router = {{add_matrix(concat(layer, ".router"), {experts, hidden})}},
                              .gate_up = stack(".gate_ups", 2 * width, hidden),
                              .down = stack(".downs", hidden, width),
                              .shared = std::get<model::MlpSpec>(feed)};
  }
}

std::shared_ptr<const model::Storage> TinyModel::keep(const std::string& name,
                                                      std::span<const std::byte> bytes) {
  const auto memory = std::make_shared<Memory>();
  memory->bytes.assign(bytes.begin(), bytes.end());
  return memories_[name] = memory;
}

std::string TinyModel::add(const std::string& name, const model::Shape& shape, float mean,
                           float deviation) {
  std::vector<float> values(
      std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{}));
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = mean + deviation * random_bell(random_bits(0, memories_.size() + 1), i);
  }
  store(name, values, shape);
  return name;
}

model::MatrixNames TinyModel::add_matrix(const std::string& name, const model::Shape& shape) {
  return {add(name, shape, 0, 1 / std::sqrt(static_cast<float>(shape.back())))};
}

model::VectorSpec TinyModel::add_norm(const std::string& name, int width) {
  return {.tensors = {add(name, {width}, 1, 0.1F)}};
}

std::span<std::byte> TinyModel::bytes(const std::string& name) { return memories_.at(name)->bytes; }

std::span<float> TinyModel::values(const std::string& name) {
  return {reinterpret_cast<float*>(bytes(name).data()), bytes(name).size() / sizeof(float)};
}

void TinyModel::set_windows(const std::array<int, num_layers>& windows) {
  for (int layer = 0; layer < num_layers; ++layer) attention(layer).window = windows[layer];
}

std::vector<model::WeightSpec*> TinyModel::dense_matrices() {
  std::vector<model::WeightSpec*> all;
  for (int layer = 0; layer < num_layers; ++layer) {
    auto& mlp = std::get<model::MlpSpec>(spec.layers[layer].feed);
    all.insert(all.end(), {&attention(layer).qkv, &attention(layer).out, &mlp.gate_up, &mlp.down});
  }
  return all;
}

void TinyModel::quantize() {
  for (model::WeightSpec* matrix : dense_matrices()) {
    for (model::MatrixNames& names : matrix->tensors) {
      const model::Shape shape = checkpoint.at(names.values).shape;
      names.scales = add(names.values + "_scales", {shape[0], 1}, 0.004F, 0.0005F);
      const std::span<float> scales = values(names.scales);
      std::vector<E4M3> codes;
      for (const float value : values(names.values)) {
        codes.push_back(E4M3::from(value / scales[codes.size() / shape[1]]));
      }
      store(names.values, codes, shape);
    }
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
