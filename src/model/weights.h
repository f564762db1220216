#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "device/tensor.h"
#include "model/checkpoint.h"
#include "model/config.h"
#include "model/rank.h"

namespace octavo::model {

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
  std::unique_ptr<ops::Matrix> embedding;  ///< null unless `Shard::has_tables`
  std::unique_ptr<ops::Matrix> head;       ///< null also if tied to `embedding`
  std::vector<LayerWeights> layers;
  device::Tensor final_norm;
  std::size_t bytes = 0;
};

// In both functions, a null `checkpoint` stands for random weights.

/// The bytes that a shard's weights will take, but for padding. Reads only the scales, and throws
/// `InvalidArgument`, naming the tensor, if one is missing or misshapen, or a scale is unusable.
std::size_t survey_weights(const ModelConfig& config, const Shard& shard,
                           const Checkpoint* checkpoint);

/// Loads the shard of `rank`. Throws `Error` if `keep_going` says no.
Weights load_weights(const ModelConfig& config, const Rank& rank, const Checkpoint* checkpoint,
                     const KeepGoing& keep_going);

}  // namespace octavo::model
