#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "model/cache.h"
#include "model/rope.h"
#include "model/weight_source.h"

namespace octavo::model {

/// One step's tokens, on the device.
struct Inputs {
  TensorView tokens = {};     ///< int32 [tokens]
  TensorView positions = {};  ///< int32 [tokens]
  /// int64 [groups of pages, tokens]; negative for a padding row, which writes nothing
  TensorView slots = {};
  PagedBatch batch = {};
  StateInputs states = {};  ///< absent if no layer has a state
  /// For a draft head: the model's `Decoder::taps`. Without them, it goes on from its last
  /// `finish`.
  TensorView taps = {};
};

/// What a mixer works with in one step.
struct MixerPass {
  const Rank& rank;
  ops::Scratch& scratch;
  const Inputs& inputs;
  std::span<const RopeTable> ropes;
  Cache& cache;
  int first_layer;  ///< the place in the cache of the model's layer 0
  int layer;
};

/// One rank's share of the block that passes information between tokens.
class Mixer {
 public:
  virtual ~Mixer() = default;

  /// The weights that it reads first.
  virtual const ops::Matrix& first_matrix() const = 0;
  /// The form in which it wants its input.
  virtual ops::InputFormat input() const { return first_matrix().input(); }
  /// For its input and for `mix`.
  virtual ops::ScratchNeed need(const ops::Ops& ops, std::int64_t tokens) const = 0;
  /// Adds the tokens to the cache, and writes what each gathers from it to `mixed`.
  virtual void mix(const ops::Operand& x, const TensorView& mixed, const MixerPass& pass) const = 0;

  // The GEMM from `mixed` to the block's update, which only some rows may need.
  virtual const ops::Matrix& out() const = 0;
  virtual TensorView out_bias() const = 0;
};

std::unique_ptr<Mixer> make_mixer(const MixerSpec& spec, const ModelSpec& model, Shard shard,
                                  WeightSource& source);

/// What each layer's mixer keeps of a request. The last layers have no entry if they share others'
/// KV.
std::vector<CacheNeed> cache_needs(const ModelSpec& model, Shard shard);

}  // namespace octavo::model
