"""The parts that families are made of, under their usual keys and names."""

from collections.abc import Callable, Sequence
from typing import Any

from octavo._checkpoint.modules import Module, Weights
from octavo._core import spec
from octavo._families._family import Config

_ACTIVATIONS = {
    "silu": spec.Activation.silu,
    "swish": spec.Activation.silu,
    "gelu_pytorch_tanh": spec.Activation.gelu_tanh,
}
_EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
# Random embeddings are too small to tell tokens apart once a few layers have been added to them,
# so all of a request's tokens would choose the same experts. This lifts their deviation to 8.
_RANDOM_EMBEDDING_FACTOR = 400


def attention(
    config: Config,
    at: Module,
    *,
    projections: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: bool = False,
    norm_offset: float = 0,
    is_gated: bool = False,
    **fields: Any,
) -> spec.AttentionSpec:
    """`at` is the layer. A gate's rows lie among Q's. `fields` are more of `AttentionSpec`'s."""
    at /= "self_attn"
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        config.reject("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    absent, has_keys = spec.VectorSpec(), fields.get("kv_layer") is None
    return spec.AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=config.head_dim,
        is_gated=is_gated,
        qkv=at.linear(*projections, is_interleaved=is_gated),
        qkv_bias=at.bias(*projections, is_interleaved=is_gated) if qkv_bias else absent,
        q_norm=at.norm("q_norm", norm_offset) if qk_norm else absent,
        k_norm=at.norm("k_norm", norm_offset) if qk_norm and has_keys else absent,
        out=at.linear("o_proj"),
        out_bias=at.bias("o_proj") if out_bias else absent,
        **fields,
    )


def mlp(
    config: Config,
    at: Module,
    *,
    projections: Sequence[str] = ("gate_proj", "up_proj"),
    channels: int | None = None,
    bias: bool = False,
    activation_key: str = "hidden_act",
) -> spec.MlpSpec:
    return spec.MlpSpec(
        channels=channels or config.integer("intermediate_size"),
        activation=activation(config, activation_key),
        gate_up=at.linear(*projections),
        gate_up_bias=at.bias(*projections) if bias else spec.VectorSpec(),
        down=at.linear("down_proj"),
        down_bias=at.bias("down_proj") if bias else spec.VectorSpec(),
    )


def experts(
    config: Config,
    at: Module,
    *,
    count_keys: Sequence[str] = ("num_local_experts", "num_experts"),
    top_k_key: str = "num_experts_per_tok",
    activation_key: str = "hidden_act",
    channels: int,
    renormalizes: bool,
    scoring: spec.Scoring = spec.Scoring.softmax,
    factor: float = 1,
    router: str = "gate",
    own_names: tuple[str, str, str] = _EXPERT_PARTS,
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
    is_interleaved: bool = False,
    is_transposed: bool = False,
    **fields: Any,
) -> spec.ExpertsSpec:
    """Stored as a module each, or as two `stacked` tensors. `fields` are `ExpertsSpec`'s.

    A module's matrices have the family's `own_names` or, if a quantiser split the stacks, the usual
    ones. In stacks, gate and up may take turns, and each matrix may be [inputs, outputs].
    """
    count_key = min(count_keys, key=lambda key: not config.has(key))
    count = config.integer(count_key, most=spec.MAX_EXPERTS)
    top_k = config.integer(top_k_key, most=min(count, spec.MAX_TOP_K))
    each = own_names if _has_expert(at, own_names) else _EXPERT_PARTS
    if _has_expert(at, each):
        if is_interleaved:
            # Under the same names, some quantisers part gate from up, and some just halve the rows.
            raise ValueError(
                f"{at.path}.experts are stored as a module each, which is not supported for this "
                "family; use a checkpoint that stacks them, in MXFP4 or in 16 bits"
            )
        gate_up = at.linear(*(f"experts.{i}.{half}" for i in range(count) for half in each[:2]))
        down = at.linear(*(f"experts.{i}.{each[2]}" for i in range(count)))
    else:
        gate_up = at.stack(stacked[0], is_interleaved=is_interleaved, is_transposed=is_transposed)
        down = at.stack(stacked[1], is_transposed=is_transposed)
    return spec.ExpertsSpec(
        experts=count,
        channels=channels,
        activation=activation(config, activation_key),
        rule=spec.RoutingRule(
            top_k=top_k, scoring=scoring, renormalizes=renormalizes, factor=factor
        ),
        router=(at / router).wide(),
        gate_up=gate_up,
        down=down,
        **fields,
    )


def _has_expert(at: Module, parts: Sequence[str]) -> bool:
    return any((at / f"experts.0.{part}").has_weight() for part in parts)


def pre_norm_layer(
    at: Module,
    mixer: spec.AttentionSpec | spec.DeltaSpec,
    feed: spec.MlpSpec | spec.ExpertsSpec,
    norm_offset: float = 0,
) -> spec.LayerSpec:
    return spec.LayerSpec(
        before_mixer=at.norm("input_layernorm", norm_offset),
        mixer=mixer,
        before_feed=at.norm("post_attention_layernorm", norm_offset),
        feed=feed,
    )


def decoder(
    config: Config,
    weights: Weights,
    layer: Callable[[int, Module], spec.LayerSpec],
    ropes: Sequence[spec.RopeSpec],
    *,
    embedding_factor: float = 1,
    residual_factor: float = 1,
    logit_factor: float = 1,
    logit_cap: float = 0,
    norm_offset: float = 0,
    layer_embedding: spec.LayerEmbeddingSpec | None = None,
) -> spec.ModelSpec:
    layers = [layer(index, weights.layer(index)) for index in config.layers]
    if weights.are_random and not all(isinstance(each.feed, spec.MlpSpec) for each in layers):
        embedding_factor = _RANDOM_EMBEDDING_FACTOR
    # Configs with a vision tower often claim a tied head by default, and come with their own.
    # So does a model whose head was packed.
    is_tied = config.flag("tie_word_embeddings") and not (
        weights.head.is_packed() or (config.has_vision and weights.head.has_weight())
    )
    table = weights.decoder / "embed_tokens"
    if is_tied and not table.has_weight() and weights.head.has_weight():
        table = weights.head  # Of two tied tensors, some writers keep the first in the alphabet.
    return spec.ModelSpec(
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        dtype=weights.dtype,
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        residual_factor=residual_factor,
        embedding=spec.EmbeddingSpec(table=table.wide(), factor=embedding_factor),
        ropes=ropes,
        layers=layers,
        head=spec.HeadSpec(
            norm=weights.decoder.norm("norm", norm_offset),
            table=None if is_tied else weights.head.as_stored(),
            logits=spec.LogitRule(factor=logit_factor, cap=logit_cap),
        ),
        layer_embedding=layer_embedding,
    )


def activation(config: Config, key: str) -> spec.Activation:
    name = config.text(key, "silu")
    if name not in _ACTIVATIONS:
        config.refuse(key, f"Octavo has {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
