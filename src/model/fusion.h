#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "model/weight_source.h"

namespace octavo::model {

/// The start of a draft head, as `FusionSpec` describes it. Every rank has all of it.
class Fusion {
 public:
  Fusion(const FusionSpec& spec, const ModelSpec& model, WeightSource& source);

  /// For the next two.
  ops::ScratchNeed need(const ops::Ops& ops, std::int64_t tokens) const;
  /// The hidden states that the model's taps, [taps, tokens, width], stand for.
  TensorView read_taps(ops::Ops& ops, const TensorView& taps, ops::Scratch& scratch) const;
  /// Turns `residual`, which holds the embeddings, into the residual. Returns the mixer's input,
  /// which is absent if that is a norm of the residual as usual.
  TensorView run(ops::Ops& ops, const TensorView& hidden, const TensorView& residual,
                 ops::Scratch& scratch) const;

  bool norms_output() const { return norms_output_; }

 private:
  int width_;
  float norm_epsilon_;
  bool norms_residual_;
  bool norms_output_;
  std::vector<device::Tensor> tap_norms_;         ///< for all taps or none
  device::Tensor taps_norm_;                      ///< optional
  std::unique_ptr<ops::Matrix> taps_projection_;  ///< optional
  device::Tensor embedding_norm_;
  device::Tensor hidden_norm_;
  std::unique_ptr<ops::Matrix> projection_;  ///< optional
};

}  // namespace octavo::model
