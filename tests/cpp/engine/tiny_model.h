#pragma once

#include <gtest/gtest.h>

#include <array>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/codec.h"
#include "engine/answers.h"
#include "engine/engine.h"

namespace octavo::engine {

/// A random model with every optional part, and weights large enough that attention matters.
class TinyModel {
 public:
  static constexpr int vocab_size = 104;
  static constexpr int num_layers = 3;
  static constexpr int head_dim = 32;

  explicit TinyModel(int num_kv_heads = 2);
  TinyModel(const TinyModel&) = delete;

  /// The values of a tensor, to be edited.
  std::span<float> values(const std::string& name);

  /// The bytes of any tensor.
  std::span<std::byte> bytes(const std::string& name);

  model::AttentionSpec& attention(int layer) {
    return std::get<model::AttentionSpec>(spec.layers[layer].mixer);
  }
  void set_windows(const std::array<int, num_layers>& windows);
  /// Gives all layers but the first 8 experts, of which a token takes 2, and a shared one.
  void add_experts();
  /// Puts the gated delta rule, with slow decay, in place of a layer's attention.
  void make_recurrent(int layer);
  /// Those of attention and of the MLPs.
  std::vector<model::WeightSpec*> dense_matrices();
  /// Stores those in e4m3, with a scale for each row.
  void quantize();

  // Each adds a tensor of random values.
  model::MatrixNames add_matrix(const std::string& name, const model::Shape& shape);
  model::VectorSpec add_norm(const std::string& name, int width);

  /// Adds or replaces a tensor.
  template <class T>
  void store(const std::string& name, const std::vector<T>& values, const model::Shape& shape) {
    checkpoint[name] = {.storage = keep(name, std::as_bytes(std::span(values))),
                        .dtype = sizeof(T) == 1 ? "fp8_e4m3" : "float32",
                        .shape = shape};
  }

  model::ModelSpec spec;
  model::Checkpoint checkpoint;

 private:
  struct Memory;

  std::shared_ptr<const model::Storage> keep(const std::string& name,
                                             std::span<const std::byte> bytes);
  /// Returns the name.
  std::string add(const std::string& name, const model::Shape& shape, float mean, float deviation);
  model::LayerSpec add_layer(const std::string& root, int num_kv_heads);

  std::map<std::string, std::shared_ptr<Memory>> memories_;
};

/// A small cache, so that no test takes the whole device.
EngineConfig tiny_config(Device device, DType cache_dtype = DType::e4m3);

/// Polls until `count` requests have ended.
Answers await(Engine& engine, std::size_t count);
/// Adds the submissions and waits for their ends.
Answers generate(Engine& engine, const std::vector<Submission>& submissions);

inline Device device_named(const std::string& name) {
  return name == "cuda" ? Device::cuda() : Device::cpu();
}

inline bool is_missing(Device device) {
  return device.is_cuda() && device::cuda_device_count() == 0;
}

/// A test that runs on each device: instantiate it with `each_device()` and `device_label`.
class OnDevice : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (is_missing(device)) GTEST_SKIP() << "there is no CUDA device";
  }

  const Device device = device_named(GetParam());
  TinyModel tiny;
};

inline auto each_device() { return testing::Values("cpu", "cuda"); }
inline std::string device_label(const testing::TestParamInfo<std::string>& info) {
  return info.param;
}

}  // namespace octavo::engine
