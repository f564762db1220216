#pragma once

// A model as data: its parts, their sizes, and the names of the tensors that hold their weights.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "model/packing.h"
#include "ops/ops.h"

namespace octavo::model {

/// The names of one stored matrix and of the tensors that go with it.
struct MatrixNames {
  std::string values = {};
  std::string scales = {};       ///< without them, the values may not be FP8
  std::string input_scale = {};  ///< read for FP8 values with `Rounding::fixed`
  // Of a matrix with a `Packing`.
  std::string zero_points = {};
  std::string column_groups = {};  ///< optional: int32 [columns], the group of each
  std::string factor = {};
};

/// A matrix that one GEMM multiplies by. Its rows come in sections, such as Q, K and V, which the
/// part that uses it lays out, along with the axis that ranks share.
struct WeightSpec {
  /// One for each section, except that the first holds as many as leaves one for each of the rest.
  /// For experts, that is repeated for each in turn.
  std::vector<MatrixNames> tensors = {};
  bool is_stacked = false;  ///< the tensors are not repeated, but have a first axis of experts
  bool quantize = false;    ///< it becomes FP8 while loading, if it is not stored so
  ops::Rounding rounding = ops::Rounding::none;  ///< of its input, if it is FP8
  std::optional<Packing> packing = {};  ///< if it is stored in 4 or 8 bits, with groups of scales
  bool is_interleaved = false;          ///< the first tensor's sections take turns: see `Section`
  bool is_transposed = false;           ///< each of its tensors, which are wide, is [columns, rows]
};

/// A bias, or the gains of an RMS norm. It is absent if it has no tensors.
struct VectorSpec {
  std::vector<std::string> tensors = {};  ///< as in `WeightSpec`
  float offset = 0;                       ///< added to each stored value
  bool is_interleaved = false;            ///< as in `WeightSpec`
  float factor = 1;                       ///< multiplies each value, after the offset

  explicit operator bool() const { return !tensors.empty(); }
};

/// Rotary position embedding of queries and keys.
struct RopeSpec {
  int head_dim = 0;
  int max_positions = 0;
  /// Radians a position, for the n pairs among a head's first 2n channels. The rest do not turn.
  std::vector<float> inverse_frequencies = {};
  bool is_interleaved = false;  ///< pair i is channels 2i and 2i + 1, rather than i and n + i
  float attention_factor = 1;   ///< multiplies the channels that turn
  /// Optional: multiplies a query by entry `position / query_scale_period`.
  std::vector<float> query_scales = {};
  int query_scale_period = 1;
};

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int rope = 0;    ///< index into `ModelSpec::ropes`
  int window = 0;  ///< the keys that a token sees, itself included, or 0 for all
  std::optional<float> softmax_scale = {};  ///< 1 / √head_dim if unset
  float soft_cap = 0;                       ///< of the scores, if positive
  WeightSpec qkv = {};
  VectorSpec qkv_bias = {};
  VectorSpec q_norm = {};
  VectorSpec k_norm = {};
  bool norms_span_heads = false;  ///< one norm of all Q and one of all K, rather than one a head
  VectorSpec sinks = {};          ///< for each head, the score of one more key, whose value is 0
  WeightSpec out = {};
  VectorSpec out_bias = {};
  bool norms_values = false;  ///< each head of V gets an RMS norm without gains
  /// An earlier layer of the same shape, whose keys and values this one attends to. Then `qkv` and
  /// its bias hold only Q, and there is no `k_norm`. Such layers come after all others.
  std::optional<int> kv_layer = {};
  /// The heads' outputs are multiplied by the sigmoid of a gate. Its rows are a section of `qkv`
  /// after Q's, and if the two are interleaved, they take turns head by head.
  bool is_gated = false;
};

/// The gated delta rule, as in `ops::DeltaRule`. Interleaved sections take turns key head by key
/// head.
struct DeltaSpec {
  ops::DeltaShape shape = {};
  WeightSpec qkvz = {};
  WeightSpec ba = {};
  VectorSpec convolution = {};  ///< stored as [channels, 1, taps]
  VectorSpec log_rates = {};
  VectorSpec step_bias = {};
  VectorSpec norm = {};
  WeightSpec out = {};
};

/// down(activation(gate(x)) × up(x))
struct MlpSpec {
  int channels = 0;
  ops::Activation activation = ops::Activation::silu;
  WeightSpec gate_up = {};
  VectorSpec gate_up_bias = {};
  WeightSpec down = {};
  VectorSpec down_bias = {};
};

/// MLPs of one shape, of which a router chooses a few for each token.
struct ExpertsSpec {
  int experts = 0;
  int channels = 0;
  ops::Activation activation = ops::Activation::silu;
  std::optional<ops::ClampedSwiglu> clamp = {};  ///< takes the place of the activation
  ops::RoutingRule rule = {};
  WeightSpec router = {};
  VectorSpec router_bias = {};
  VectorSpec choice_bias = {};
  WeightSpec gate_up = {};
  VectorSpec gate_up_bias = {};  ///< its tensors have a first axis of experts
  WeightSpec down = {};
  VectorSpec down_bias = {};           ///< likewise
  std::optional<MlpSpec> shared = {};  ///< an expert that every token takes
  VectorSpec expert_factors = {};      ///< for each expert, a last factor of its choices' weights
  /// The router reads this norm of the residual, rather than what the experts read.
  VectorSpec router_norm = {};
  VectorSpec shared_gate = {};  ///< as in `ops::Experts`, and stored as [1, hidden_size]
};

/// after_mlp(mlp(x)) + after_experts(experts(before_experts(residual))), with three RMS norms.
struct ParallelSpec {
  MlpSpec mlp = {};
  VectorSpec after_mlp = {};
  VectorSpec before_experts = {};
  ExpertsSpec experts = {};
  VectorSpec after_experts = {};
};

/// Passes information between tokens.
using MixerSpec = std::variant<AttentionSpec, DeltaSpec>;
/// Works on each token alone.
using FeedSpec = std::variant<MlpSpec, ExpertsSpec, ParallelSpec>;

/// Brings a layer's own embedding of the token (see `LayerEmbeddingSpec`) into the residual:
/// after(out(activation(gate(residual)) × the embedding)).
struct InletSpec {
  ops::Activation activation = ops::Activation::silu;
  WeightSpec gate = {};
  WeightSpec out = {};
  VectorSpec after = {};
};

/// Two blocks. Each adds `residual_factor` × after(block(before(residual))) to the residual, where
/// the norms before and after are optional. An inlet is a third.
struct LayerSpec {
  VectorSpec before_mixer = {};
  MixerSpec mixer = {};
  VectorSpec after_mixer = {};
  VectorSpec before_feed = {};
  FeedSpec feed = {};
  VectorSpec after_feed = {};
  std::optional<InletSpec> inlet = {};  ///< if and only if the model has a `layer_embedding`
  VectorSpec scale = {};                ///< one number, which multiplies the residual at the end
};

struct EmbeddingSpec {
  WeightSpec table = {};
  float factor = 1;
};

/// Per-layer embeddings. Each layer has `width` columns of the table and as many rows of the
/// projection, and gets `table_factor` × table[token] + norm(`projection_factor` × projection(x)),
/// where x is the token's embedding.
struct LayerEmbeddingSpec {
  int width = 0;
  WeightSpec table = {};
  float table_factor = 1;
  WeightSpec projection = {};
  float projection_factor = 1;
  VectorSpec norm = {};
};

struct HeadSpec {
  VectorSpec norm = {};
  std::optional<WeightSpec> table = {};  ///< the embedding's if unset
  ops::LogitRule logits = {};
  /// Optional, for a draft head whose table has only some tokens: that of each row.
  std::vector<std::int32_t> tokens = {};
};

/// Makes a decoder of one layer a *draft head*, as in EAGLE and in multi-token prediction (MTP). At
/// each position it reads another model's hidden state and the next token's embedding. From there
/// on, its own output stands in for the hidden state.
struct FusionSpec {
  /// The other model's layers whose inputs, side by side, `taps_projection` turns into the hidden
  /// state. Without any, the hidden state is the input of that model's output head.
  std::vector<int> taps = {};
  /// Optional norms before that: one for each tap, and one over all of them.
  std::vector<VectorSpec> tap_norms = {};
  VectorSpec taps_norm = {};
  WeightSpec taps_projection = {};
  // The embedding and the hidden state are normed, and put side by side in this order.
  VectorSpec embedding_norm = {};
  VectorSpec hidden_norm = {};
  /// Turns that into the residual. Without it, that is the mixer's input, in place of a norm of the
  /// residual, and the residual is the hidden state.
  std::optional<WeightSpec> projection = {};
  bool norms_residual = false;  ///< that hidden state is the normed one
  bool norms_output = true;     ///< the output that stands in has been through the head's norm
  // These are the other model's.
  bool borrows_embedding = true;
  bool borrows_head = true;
};

struct ModelSpec {
  int vocab_size = 0;
  int hidden_size = 0;
  DType dtype = DType::bf16;  ///< of the matrices that are neither FP8 nor packed
  float norm_epsilon = 0;
  float residual_factor = 1;
  EmbeddingSpec embedding = {};
  std::vector<RopeSpec> ropes = {};
  std::vector<LayerSpec> layers = {};
  HeadSpec head = {};
  std::optional<LayerEmbeddingSpec> layer_embedding = {};
  std::optional<FusionSpec> fusion = {};
};

int mixer_input_width(const ModelSpec& model);
/// Whether it is attention with a `kv_layer`.
bool shares_kv(const MixerSpec& mixer);
/// Null if it has none.
const ExpertsSpec* experts_of(const FeedSpec& feed);

/// Throws `InvalidArgument`, naming the field, unless `model` is consistent.
void validate(const ModelSpec& model);
/// Throws `InvalidArgument`, naming what does not fit, unless `drafter` can draft for `model`.
void validate_drafter(const ModelSpec& drafter, const ModelSpec& model);
/// Throws `InvalidArgument` if `device` has no kernels for the model's shape or parts.
void validate_device(const ModelSpec& model, Device device);

}  // namespace octavo::model
