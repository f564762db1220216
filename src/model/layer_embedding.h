#pragma once

// Per-layer embeddings: what makes them once a step, and what brings each into its layer.

#include <cstdint>
#include <memory>

#include "model/weight_source.h"

namespace octavo::model {

/// A `LayerEmbeddingSpec` with its weights, which only the first rank holds.
class LayerEmbedding {
 public:
  LayerEmbedding(const LayerEmbeddingSpec& spec, const ModelSpec& model, WeightSource& source);

  ops::ScratchNeed need(const ops::Ops& ops, std::int64_t tokens) const;
  /// Fills `out` [tokens, layers × width] from the tokens and their embeddings `x`.
  void embed(ops::Ops& ops, const TensorView& tokens, const TensorView& x, const TensorView& out,
             ops::Scratch& scratch) const;

 private:
  int width_;
  float table_factor_;
  float projection_factor_;
  float norm_epsilon_;
  std::unique_ptr<ops::Matrix> table_;
  std::unique_ptr<ops::Matrix> projection_;
  device::Tensor norm_;
};

/// An `InletSpec` with its weights. They are small, so every rank holds them whole, which saves a
/// sum over ranks in each layer.
class Inlet {
 public:
  Inlet(const InletSpec& spec, int hidden_size, int width, WeightSource& source);

  /// For its input and for `run`.
  ops::ScratchNeed need(const ops::Ops& ops, std::int64_t tokens) const;
  /// The block's update, before its norm. `input` has no gains, and `embeddings` are the layer's
  /// own columns.
  ops::Result run(ops::Ops& ops, const ops::Norm& input, const TensorView& embeddings,
                  ops::Scratch& scratch) const;
  /// The gains of that norm.
  TensorView after() const { return after_; }

 private:
  ops::Activation activation_;
  std::unique_ptr<ops::Matrix> gate_;
  std::unique_ptr<ops::Matrix> out_;
  device::Tensor after_;
};

}  // namespace octavo::model
