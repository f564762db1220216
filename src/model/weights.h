#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "device/tensor.h"
#include "model/config.h"
#include "model/rank.h"

namespace octavo::model {

/// A dense tensor as a checkpoint stores it, in host memory that someone else owns.
struct StoredTensor {
  std::span<const std::byte> bytes;
  std::string dtype;  ///< as `name_of` spells it; only checked if the model uses the tensor
  std::vector<std::int64_t> shape;
  /// The bytes lie in a read-only mapping of a file, so their pages can be dropped once read.
  bool file_backed = false;
};

/// Tensors by their Hugging Face names.
using Checkpoint = std::unordered_map<std::string, StoredTensor>;

/// Vectors are float32, and absent where the model has none.
struct LayerWeights {
  device::Tensor attention_norm;
  std::unique_ptr<ops::Matrix> qkv;
  device::Tensor qkv_bias;
  device::Tensor q_norm;
  device::Tensor k_norm;
  std::unique_ptr<ops::Matrix> attention_out;
  device::Tensor mlp_norm;
  std::unique_ptr<ops::Matrix> gate_up;
  std::unique_ptr<ops::Matrix> down;
};

/// One shard's weights, on its device.
struct Weights {
  std::unique_ptr<ops::Matrix> embedding;
  std::unique_ptr<ops::Matrix> head;  ///< null if tied to `embedding`
  std::vector<LayerWeights> layers;
  device::Tensor final_norm;
  std::size_t bytes = 0;
};

// In both functions, a null `checkpoint` stands for random weights.

/// The bytes that a shard's weights will take, but for padding. Reads no tensor's data, and throws
/// `InvalidArgument`, naming the tensor, if one is missing or misshapen.
std::size_t survey_weights(const ModelConfig& config, const Shard& shard,
                           const Checkpoint* checkpoint);

/// Loads the shard of `rank`. Throws `Error` if `keep_going` says no.
Weights load_weights(const ModelConfig& config, const Rank& rank, const Checkpoint* checkpoint,
                     const KeepGoing& keep_going);

}  // namespace octavo::model
