#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "model/feed.h"
#include "model/fusion.h"
#include "model/layer_embedding.h"
#include "model/mixer.h"

namespace octavo::model {

/// A `LayerSpec` with its weights. A norm's gains are absent where the model has no norm.
struct Layer {
  device::Tensor before_mixer;
  std::unique_ptr<Mixer> mixer;
  device::Tensor after_mixer;
  device::Tensor before_feed;
  std::unique_ptr<Feed> feed;
  device::Tensor after_feed;
  std::optional<Inlet> inlet;
  float scale;
};

/// One shard's weights, on its device.
struct Weights {
  std::shared_ptr<const ops::Matrix> embedding;   ///< null unless `Shard::is_first`
  std::shared_ptr<const ops::Matrix> head;        ///< likewise
  std::optional<LayerEmbedding> layer_embedding;  ///< likewise, if the model has one
  std::optional<Fusion> fusion;  ///< of a draft head, whose two tables may be left to borrow
  std::vector<Layer> layers;
  device::Tensor final_norm;
  std::size_t bytes = 0;
  std::string kinds;  ///< how the blocks' matrices are held, such as "bfloat16 and fp8"
};

/// Of the embedding, and of the output head.
Layout table_layout(const ModelSpec& model);

// In both functions, a null `checkpoint` stands for random weights.

/// The bytes that a shard's weights will take, but for padding. Reads no matrix, and throws
/// `InvalidArgument`, naming the tensor, if one is missing or misshapen, or a scale is unusable.
std::size_t survey_weights(const ModelSpec& model, Shard shard, const Checkpoint* checkpoint);

/// Loads the shard of `rank`. Throws `Error` if `keep_going` says no.
Weights load_weights(const ModelSpec& model, const Rank& rank, const Checkpoint* checkpoint,
                     const KeepGoing& keep_going);

}  // namespace octavo::model
