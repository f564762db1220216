// octavo._core.spec: a model as data. src/model/spec.h explains each field.

#include "model/spec.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "fields.h"
#include "model/rope.h"
#include "model/shard.h"
#include "module.h"

namespace octavo::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using namespace model;
using namespace ops;

void bind_packing(const nb::module_& module) {
  nb::enum_<Code>(module, "Code")
      .value("int4", Code::int4)
      .value("int8", Code::int8)
      .value("e2m1", Code::e2m1);

  nb::enum_<ScaleType>(module, "ScaleType")
      .value("f32", ScaleType::f32)
      .value("f16", ScaleType::f16)
      .value("bf16", ScaleType::bf16)
      .value("e4m3", ScaleType::e4m3)
      .value("e8m0", ScaleType::e8m0);

  nb::enum_<CodeLayout>(module, "CodeLayout", "How codes fill a tensor.")
      .value("row_words", CodeLayout::row_words)
      .value("row_bytes", CodeLayout::row_bytes)
      .value("row_blocks", CodeLayout::row_blocks)
      .value("column_words", CodeLayout::column_words)
      .value("shuffled_words", CodeLayout::shuffled_words);

  nb::enum_<Factor>(module, "Factor", "What one number for a whole matrix does to its weights.")
      .value("none", Factor::none)
      .value("multiplies", Factor::multiplies)
      .value("divides", Factor::divides);

  bind_struct(module, "Packing", "How narrow weights are stored. See src/model/packing.h.",
              field("code", &Packing::code), field("layout", &Packing::layout),
              field("group_columns", &Packing::group_columns),
              field("scale_type", &Packing::scale_type),
              field("has_zero_points", &Packing::has_zero_points),
              field("zero_points_less_one", &Packing::zero_points_less_one),
              field("factor", &Packing::factor), field("is_reordered", &Packing::is_reordered))
      .def("__eq__", &Packing::operator==, nb::is_operator(),
           nb::sig("def __eq__(self, arg: object, /) -> bool"));
}

void bind_weights(const nb::module_& module) {
  nb::enum_<Rounding>(module, "Rounding", "How the input of an FP8 matrix is rounded.")
      .value("none", Rounding::none)
      .value("fixed", Rounding::fixed)
      .value("per_row", Rounding::per_row)
      .value("per_group", Rounding::per_group);

  bind_struct(module, "MatrixNames", "The names of a stored matrix and of its scales.",
              field("values", &MatrixNames::values), field("scales", &MatrixNames::scales),
              field("input_scale", &MatrixNames::input_scale),
              field("zero_points", &MatrixNames::zero_points),
              field("column_groups", &MatrixNames::column_groups),
              field("factor", &MatrixNames::factor));

  bind_struct(module, "WeightSpec", "A matrix that one GEMM multiplies by.",
              field("tensors", &WeightSpec::tensors), field("is_stacked", &WeightSpec::is_stacked),
              field("quantize", &WeightSpec::quantize), field("rounding", &WeightSpec::rounding),
              field("packing", &WeightSpec::packing),
              field("is_interleaved", &WeightSpec::is_interleaved),
              field("is_transposed", &WeightSpec::is_transposed));

  bind_struct(module, "VectorSpec", "A bias or a norm's gains. It is absent if it has no tensors.",
              field("tensors", &VectorSpec::tensors), field("offset", &VectorSpec::offset),
              field("is_interleaved", &VectorSpec::is_interleaved),
              field("factor", &VectorSpec::factor));
}

void bind_mixers(const nb::module_& module) {
  bind_struct(module, "RopeSpec", "Rotary position embedding of queries and keys.",
              field("head_dim", &RopeSpec::head_dim),
              field("max_positions", &RopeSpec::max_positions),
              field("inverse_frequencies", &RopeSpec::inverse_frequencies),
              field("is_interleaved", &RopeSpec::is_interleaved),
              field("attention_factor", &RopeSpec::attention_factor),
              field("query_scales", &RopeSpec::query_scales),
              field("query_scale_period", &RopeSpec::query_scale_period))
      .def("pair_distance", pair_distance,
           "How far apart two channels that turn together then lie.")
      .def("channel_order", channel_order,
           "The stored channel that each of a head's comes from. Empty if none moves.");

  bind_struct(module, "AttentionSpec", "Causal attention with grouped queries.",
              field("heads", &AttentionSpec::heads), field("kv_heads", &AttentionSpec::kv_heads),
              field("head_dim", &AttentionSpec::head_dim), field("rope", &AttentionSpec::rope),
              field("window", &AttentionSpec::window),
              field("softmax_scale", &AttentionSpec::softmax_scale),
              field("soft_cap", &AttentionSpec::soft_cap), field("qkv", &AttentionSpec::qkv),
              field("qkv_bias", &AttentionSpec::qkv_bias), field("q_norm", &AttentionSpec::q_norm),
              field("k_norm", &AttentionSpec::k_norm),
              field("norms_span_heads", &AttentionSpec::norms_span_heads),
              field("sinks", &AttentionSpec::sinks), field("out", &AttentionSpec::out),
              field("out_bias", &AttentionSpec::out_bias),
              field("norms_values", &AttentionSpec::norms_values),
              field("kv_layer", &AttentionSpec::kv_layer),
              field("is_gated", &AttentionSpec::is_gated));

  bind_struct(module, "DeltaShape", "The sizes of a gated delta rule. See src/ops/delta.h.",
              field("key_heads", &DeltaShape::key_heads),
              field("value_heads", &DeltaShape::value_heads),
              field("key_dim", &DeltaShape::key_dim), field("value_dim", &DeltaShape::value_dim),
              field("taps", &DeltaShape::taps));

  bind_struct(module, "DeltaSpec", "The gated delta rule, with its convolution.",
              field("shape", &DeltaSpec::shape), field("qkvz", &DeltaSpec::qkvz),
              field("ba", &DeltaSpec::ba), field("convolution", &DeltaSpec::convolution),
              field("log_rates", &DeltaSpec::log_rates), field("step_bias", &DeltaSpec::step_bias),
              field("norm", &DeltaSpec::norm), field("out", &DeltaSpec::out));
}

void bind_feeds(const nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh);

  nb::enum_<Scoring>(module, "Scoring")
      .value("softmax", Scoring::softmax)
      .value("sigmoid", Scoring::sigmoid);

  bind_struct(module, "MlpSpec", "down(activation(gate(x)) * up(x))",
              field("channels", &MlpSpec::channels), field("activation", &MlpSpec::activation),
              field("gate_up", &MlpSpec::gate_up), field("gate_up_bias", &MlpSpec::gate_up_bias),
              field("down", &MlpSpec::down), field("down_bias", &MlpSpec::down_bias));

  bind_struct(module, "RoutingRule", "How a router's logits become a token's choices.",
              field("top_k", &RoutingRule::top_k), field("scoring", &RoutingRule::scoring),
              field("renormalizes", &RoutingRule::renormalizes),
              field("factor", &RoutingRule::factor));

  bind_struct(module, "ClampedSwiglu", "g * sigmoid(slope * g) * (u + 1), within a limit.",
              field("limit", &ClampedSwiglu::limit), field("slope", &ClampedSwiglu::slope));

  bind_struct(module, "ExpertsSpec", "MLPs of which a router chooses a few for each token.",
              field("experts", &ExpertsSpec::experts), field("channels", &ExpertsSpec::channels),
              field("activation", &ExpertsSpec::activation), field("clamp", &ExpertsSpec::clamp),
              field("rule", &ExpertsSpec::rule), field("router", &ExpertsSpec::router),
              field("router_bias", &ExpertsSpec::router_bias),
              field("choice_bias", &ExpertsSpec::choice_bias),
              field("gate_up", &ExpertsSpec::gate_up),
              field("gate_up_bias", &ExpertsSpec::gate_up_bias), field("down", &ExpertsSpec::down),
              field("down_bias", &ExpertsSpec::down_bias), field("shared", &ExpertsSpec::shared),
              field("expert_factors", &ExpertsSpec::expert_factors),
              field("router_norm", &ExpertsSpec::router_norm),
              field("shared_gate", &ExpertsSpec::shared_gate));

  bind_struct(module, "ParallelSpec", "An MLP beside experts, each between norms of its own.",
              field("mlp", &ParallelSpec::mlp), field("after_mlp", &ParallelSpec::after_mlp),
              field("before_experts", &ParallelSpec::before_experts),
              field("experts", &ParallelSpec::experts),
              field("after_experts", &ParallelSpec::after_experts));
}

void bind_whole(const nb::module_& module) {
  bind_struct(module, "InletSpec", "Brings a layer's own embedding into the residual.",
              field("activation", &InletSpec::activation), field("gate", &InletSpec::gate),
              field("out", &InletSpec::out), field("after", &InletSpec::after));

  bind_struct(module, "LayerEmbeddingSpec", "An embedding of the token for each layer.",
              field("width", &LayerEmbeddingSpec::width),
              field("table", &LayerEmbeddingSpec::table),
              field("table_factor", &LayerEmbeddingSpec::table_factor),
              field("projection", &LayerEmbeddingSpec::projection),
              field("projection_factor", &LayerEmbeddingSpec::projection_factor),
              field("norm", &LayerEmbeddingSpec::norm));

  bind_struct(module, "LayerSpec", "A mixer and a feed, each between optional norms.",
              field("before_mixer", &LayerSpec::before_mixer), field("mixer", &LayerSpec::mixer),
              field("after_mixer", &LayerSpec::after_mixer),
              field("before_feed", &LayerSpec::before_feed), field("feed", &LayerSpec::feed),
              field("after_feed", &LayerSpec::after_feed), field("inlet", &LayerSpec::inlet),
              field("scale", &LayerSpec::scale));

  bind_struct(module, "EmbeddingSpec", "factor * table[token]",
              field("table", &EmbeddingSpec::table), field("factor", &EmbeddingSpec::factor));

  bind_struct(module, "LogitRule",
              "A factor on the logits, and then a soft cap, if it is positive.",
              field("factor", &LogitRule::factor), field("cap", &LogitRule::cap));

  bind_struct(module, "HeadSpec", "The last norm and the logits. Without a table, they are tied.",
              field("norm", &HeadSpec::norm), field("table", &HeadSpec::table),
              field("logits", &HeadSpec::logits), field("tokens", &HeadSpec::tokens));

  bind_struct(module, "FusionSpec", "Makes a decoder a draft head, which reads another's states.",
              field("taps", &FusionSpec::taps), field("tap_norms", &FusionSpec::tap_norms),
              field("taps_norm", &FusionSpec::taps_norm),
              field("taps_projection", &FusionSpec::taps_projection),
              field("embedding_norm", &FusionSpec::embedding_norm),
              field("hidden_norm", &FusionSpec::hidden_norm),
              field("projection", &FusionSpec::projection),
              field("norms_residual", &FusionSpec::norms_residual),
              field("norms_output", &FusionSpec::norms_output),
              field("borrows_embedding", &FusionSpec::borrows_embedding),
              field("borrows_head", &FusionSpec::borrows_head));

  bind_struct(module, "ModelSpec", "A decoder.", field("vocab_size", &ModelSpec::vocab_size),
              field("hidden_size", &ModelSpec::hidden_size), field("dtype", &ModelSpec::dtype),
              field("norm_epsilon", &ModelSpec::norm_epsilon),
              field("residual_factor", &ModelSpec::residual_factor),
              field("embedding", &ModelSpec::embedding), field("ropes", &ModelSpec::ropes),
              field("layers", &ModelSpec::layers), field("head", &ModelSpec::head),
              field("layer_embedding", &ModelSpec::layer_embedding),
              field("fusion", &ModelSpec::fusion))
      .def("validate", validate)
      .def("validate_drafter", validate_drafter, "model"_a)
      .def("validate_ranks", validate_ranks, "ranks"_a)
      .def("validate_device", validate_device, "device"_a);
}

}  // namespace

void bind_spec(const nb::module_& module) {
  module.attr("MAX_EXPERTS") = max_experts;
  module.attr("MAX_TOP_K") = max_top_k;
  module.attr("MAX_DELTA_HEAD_DIM") = max_delta_head_dim;
  module.attr("MAX_DELTA_TAPS") = max_delta_taps;
  bind_packing(module);
  bind_weights(module);
  bind_mixers(module);
  bind_feeds(module);
  bind_whole(module);
}

}  // namespace octavo::python
