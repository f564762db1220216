#pragma once

#include <cstddef>
#include <string>

#include "device/tensor.h"
#include "model/cache.h"
#include "model/config.h"
#include "model/rank.h"
#include "model/weights.h"

namespace octavo::model {

/// One step's tokens, on the device.
struct Inputs {
  TensorView tokens = {};     ///< int32 [tokens]
  TensorView positions = {};  ///< int32 [tokens]
  TensorView slots = {};      ///< int64 [tokens]; negative for a padding row, which writes nothing
};

/// One shard of a Llama-family model. Its calls queue work on the rank's stream, between buffers at
/// fixed addresses, and neither allocate on the device nor wait for it.
class Decoder {
 public:
  /// A step has at most `max_tokens`, each at a position below `max_positions`.
  Decoder(const ModelConfig& config, Weights weights, const Rank& rank, int max_tokens,
          int max_positions);

  /// Appends the tokens to every layer of `cache`, which must be planned for them, and stops after
  /// the last one's attention. Returns false if `keep_going`, which is asked before each layer, cut
  /// it short.
  bool forward(const Inputs& inputs, Cache& cache, const KeepGoing& keep_going);
  /// Runs the rest of the last layer, which no other token depends on, for only the int32 `rows` of
  /// that `forward`. Their outputs become the first rows of `states`. It can be called once.
  void finish(const TensorView& rows);
  /// [max_tokens or more, hidden_size]
  TensorView states() const { return residual_; }
  /// Fills float32 `out` [rows, vocabulary] with the logits of rows like those. Only a shard with
  /// the tables can.
  void project(const TensorView& states, const TensorView& out);

  /// Each `Matrix::kind` among the layers, once.
  std::string weight_kinds() const;
  std::size_t weight_bytes() const { return weights_.bytes; }
  /// The device memory held beside the weights.
  std::size_t activation_bytes() const;

 private:
  /// Each [tokens, hidden_size]. A block adds `update`, the previous block's output, to `residual`,
  /// and leaves its own in `hidden`. That way the sum is fused with the norm. A large product may
  /// instead add itself to `residual`.
  struct Flow {
    TensorView residual;
    TensorView hidden;
  };

  /// The other ranks add zeros to rank 0's embeddings, and so need neither the table nor the
  /// tokens.
  void embed(const TensorView& tokens, const TensorView& out);
  /// A layer as far as attention, whose output it returns.
  TensorView attend(int index, const Flow& flow, const ops::Result& update, const Inputs& inputs,
                    Cache& cache);
  /// The rest of it: the product of that output, and the MLP.
  ops::Result feed_forward(const LayerWeights& layer, const Flow& flow, const TensorView& attended);
  /// Adds `update` to the residual, and returns the norm of that as the input of `weights`.
  ops::Operand add_and_norm(const Flow& flow, const ops::Result& update, const TensorView& gains,
                            const ops::Matrix& weights);
  /// A block's last product, summed over the ranks. It is absent if it is in the residual already.
  ops::Result make_update(const Flow& flow, const ops::Operand& x, const ops::Matrix& weights);

  ModelConfig config_;
  Rank rank_;
  Weights weights_;
  device::Tensor rotations_;  ///< as `ops::RopeAndAppend` takes them
  std::size_t operand_bytes_;
  // Activations, each [max_tokens, its width].
  device::Tensor residual_;
  device::Tensor hidden_;
  device::Tensor qkv_;
  device::Tensor attended_;
  device::Tensor gate_up_;
  device::Tensor gated_;
};

}  // namespace octavo::model
