#pragma once

#include <gtest/gtest.h>

#include <deque>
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

  explicit TinyModel(int num_kv_heads = 2);
  TinyModel(const TinyModel&) = delete;

  /// The values of a tensor, to be edited.
  std::span<float> values(const std::string& name);

  /// Stores the layers' matrices in e4m3, with a scale for each row.
  void quantize();

  model::ModelConfig config;
  model::Checkpoint checkpoint;

 private:
  void add(const std::string& name, std::vector<std::int64_t> shape, float mean, float deviation);

  std::deque<std::vector<float>> storage_;
  std::deque<std::vector<E4M3>> codes_;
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
