#pragma once

#include <vector>

#include "octavo/tensor.h"
#include "ops/fp8.h"

namespace octavo::model {

/// A Llama-family decoder.
struct ModelConfig {
  int vocab_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_layers = 0;
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;  ///< need not be hidden_size / num_heads
  float norm_epsilon = 0;
  bool qkv_bias = false;
  bool qk_norm = false;
  bool tied_embeddings = false;
  std::vector<int> windows = {};  ///< [layers]: the keys that a token sees, or 0 for all
  std::vector<float> rope_inverse_frequencies = {};  ///< [head_dim / 2], already scaled
  float rope_attention_factor = 1;                   ///< multiplies every cosine and sine
  DType dtype = DType::bf16;                         ///< of the weight matrices that are not FP8
  /// The layers' matrices become FP8 while loading, if they are not stored so. Random ones too.
  bool quantize = false;
  ops::Rounding rounding = ops::Rounding::none;  ///< of the input to the layers' FP8 matrices
};

/// Throws `InvalidArgument`, naming the field, unless `config` describes a model.
void validate(const ModelConfig& config);
/// Throws `InvalidArgument` if the model cannot be shared equally among `ranks`.
void validate_ranks(const ModelConfig& config, int ranks);

/// The indices [begin, begin + count).
struct Range {
  int begin = 0;
  int count = 0;

  Range operator*(int factor) const { return {begin * factor, count * factor}; }
};

/// One rank's share of every layer. Norms are whole on each rank.
struct Shard {
  Shard(const ModelConfig& config, int rank, int ranks);

  Range heads;
  Range kv_heads;   ///< repeated on several ranks when there are fewer than ranks
  Range channels;   ///< of the MLP
  bool has_tables;  ///< the embeddings and the output head, which rank 0 alone holds
};

}  // namespace octavo::model
