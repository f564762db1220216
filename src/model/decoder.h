#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "model/counters.h"
#include "model/weights.h"

namespace octavo::model {

/// The most that a decoder is asked for.
struct DecoderLimits {
  int tokens = 0;      ///< in a step
  int positions = 0;   ///< in a request
  int logit_rows = 0;  ///< in a call of `project`
};

/// A decoder's part in speculation.
struct DecoderRole {
  int first_layer = 0;  ///< in the cache, where a drafter's layers follow the model's
  /// Optional: that of a draft head which reads this decoder's hidden states.
  const FusionSpec* reader = nullptr;
};

/// One shard of a model. Its calls queue work on the rank's stream, between buffers at fixed
/// addresses, and neither allocate on the device nor wait for it.
class Decoder {
 public:
  Decoder(const ModelSpec& model, Weights weights, const Rank& rank, const DecoderLimits& limits,
          const DecoderRole& role = {});

  /// Plans attention, appends the tokens to every layer of `cache`, and stops once the last one has
  /// mixed them. Returns false if `keep_going`, which is asked before each layer, cut it short.
  bool forward(const Inputs& inputs, Cache& cache, const KeepGoing& keep_going);
  /// Runs the rest of the last layer, which no other token depends on, for only the int32 `rows` of
  /// that `forward`; a negative one is padding. Their outputs become the first rows of `states`. It
  /// can be called once.
  void finish(const TensorView& rows);
  /// [the limit on tokens or more, hidden_size]
  TensorView states() const { return residual_; }
  /// For a `reader`: [taps, the limit on tokens or more, hidden_size]. `forward` fills it for every
  /// token.
  TensorView taps() const { return taps_; }
  /// Fills float32 `out` [rows, vocabulary] with the logits of rows like those. Only the first
  /// shard can.
  void project(const TensorView& states, const TensorView& out);

  /// One pair: the experts that got a token, summed over all routings, and the routings.
  const Counters& experts_reached() const { return experts_reached_; }
  const Weights& weights() const { return weights_; }
  /// The device memory held beside the weights.
  std::size_t activation_bytes() const { return activation_bytes_; }

 private:
  /// The rows that go through a layer.
  struct Flow {
    TensorView residual;               ///< [rows, hidden_size]
    TensorView presence;               ///< as in `ops::RoutedTokens`
    TensorView layer_embeddings = {};  ///< [rows, layers × their width], if the model has them
  };

  /// What a block has left to add to the residual.
  struct Update {
    ops::Result values = {};
    TensorView gains = {};  ///< optional: of the norm after the block
    float scale = 1;        ///< multiplies the sum
  };

  // In decoder_memory.cpp, with the constructor.
  void allocate(const ModelSpec& model, const DecoderLimits& limits);
  void allocate_for_drafts(const ModelSpec& model, const DecoderLimits& limits,
                           const DecoderRole& role);

  /// The other ranks add zeros to the first one's embeddings, and so need neither the table nor the
  /// tokens.
  void embed(const TensorView& tokens, const Flow& flow);
  /// Adds `update` to the residual, and returns the input of the layer's mixer.
  ops::Operand begin_layer(int index, const Flow& flow, const Update& update, const Inputs& inputs);
  /// Where a layer's mixer leaves so many rows.
  TensorView mixed_rows(const Layer& layer, std::int64_t rows) const;
  /// A layer from there on: the mixer's last GEMM, the feed, any inlet and the scale.
  Update finish_layer(int index, const Flow& flow, const TensorView& mixed);

  // A block does not add its update to the residual: the next block's norm does, in the same pass.

  /// The first weights after the mixer's that do not depend on the tokens, if there are any.
  const ops::Matrix* matrix_after_mixer(const Layer& layer) const;
  /// The residual, if a block's last GEMM may add itself to it, given the norm `after` the block
  /// and the `scale` of their sum.
  TensorView direct_residual(const Flow& flow, const TensorView& after, float scale) const;
  /// The norm that begins a block, and adds the last one's `update` to the residual.
  ops::Norm norm_of(const Flow& flow, const Update& update, const TensorView& gains) const;

  Rank rank_;
  Weights weights_;
  float embedding_factor_;
  float residual_factor_;
  float norm_epsilon_;
  ops::LogitRule logit_rule_;
  Range cached_layers_;
  std::vector<int> tapped_layers_;
  bool taps_states_;  ///< so `forward` runs the whole last layer
  Counters experts_reached_;
  std::vector<RopeTable> ropes_;
  // `finish` reads these three, so their addresses must not depend on the number of tokens.
  device::Tensor residual_;
  device::Tensor mixed_;
  device::Tensor layer_embeddings_;  ///< optional
  // These four are optional too.
  device::Tensor taps_;
  device::Tensor carried_;      ///< a draft head's output, which stands in for the taps
  device::Tensor head_logits_;  ///< of a head that has only some tokens
  device::Tensor head_rows_;    ///< int32 [vocabulary]: each token's row in such a head, or -1
  // One block's update is read while the next one's input is written, so they take turns.
  std::optional<ops::Scratch> mixer_scratch_;
  std::optional<ops::Scratch> feed_scratch_;
  device::Allocation scratch_memory_;
  std::size_t activation_bytes_ = 0;
};

}  // namespace octavo::model
