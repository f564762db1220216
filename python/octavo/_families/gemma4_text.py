"""Gemma 4: full layers with larger heads than the local ones, and a norm on values.

Large sizes take K and V from one projection, and may run experts beside each MLP. Small ones end in
layers that share earlier layers' K and V, and give every layer an embedding of the token.
"""

from octavo._checkpoint.modules import Module, Weights
from octavo._core import spec
from octavo._families._family import Config, family
from octavo._families._parts import activation, attention, decoder, experts, mlp
from octavo._families._rope import rope_of_kind

_ACTIVATION = "hidden_activation"
_KINDS = (("full_attention", 1e6), ("sliding_attention", 1e4))
_BY_LAYER = ("head_dim", "num_key_value_heads")


@family(
    "Gemma4ForCausalLM",
    vocab_size=262144,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    hidden_activation="gelu_pytorch_tanh",
    max_position_embeddings=131072,
    sliding_window=512,
    hidden_size_per_layer_input=256,
    tie_word_embeddings=True,
    rope_parameters={
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default"},
    },
)
def gemma4_text(config: Config, weights: Weights) -> spec.ModelSpec:
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        config.refuse("use_bidirectional_attention", "Octavo runs causal decoders")
    # As in transformers, the last layer is full whatever the config says.
    slides = [*config.slides(lambda index: (index + 1) % 6 != 0)[:-1], False]
    window, biased = config.integer("sliding_window"), config.flag("attention_bias")
    k_is_v, is_doubled = config.flag("attention_k_eq_v"), config.flag("use_double_wide_mlp")
    configs, kv_layers = _configs_by_kind(config, slides), _kv_layers(config, slides)
    embedding = _layer_embedding(config, weights.decoder)

    def layer(index: int, at: Module) -> spec.LayerSpec:
        is_local, shares = slides[index], kv_layers[index] is not None
        kv = ("k_proj", "k_proj" if k_is_v and not is_local else "v_proj")
        mixer = attention(
            configs[is_local],
            at,
            projections=("q_proj",) if shares else ("q_proj", *kv),
            qkv_bias=biased,
            out_bias=biased,
            qk_norm=True,
            norms_values=True,
            softmax_scale=1,
            rope=int(is_local),
            window=window * is_local,
            kv_layer=kv_layers[index],
        )
        channels = config.integer("intermediate_size") * (2 if shares and is_doubled else 1)
        dense = mlp(config, at / "mlp", channels=channels, activation_key=_ACTIVATION)
        return spec.LayerSpec(
            before_mixer=at.norm("input_layernorm"),
            mixer=mixer,
            after_mixer=at.norm("post_attention_layernorm"),
            before_feed=at.norm("pre_feedforward_layernorm"),
            feed=_with_experts(config, at, dense) if config.flag("enable_moe_block") else dense,
            after_feed=at.norm("post_feedforward_layernorm"),
            inlet=_inlet(config, at) if embedding else None,
            scale=at.vector("layer_scalar"),
        )

    return decoder(
        config,
        weights,
        layer,
        [rope_of_kind(own, *kind) for own, kind in zip(configs, _KINDS, strict=True)],
        embedding_factor=config.integer("hidden_size") ** 0.5,
        logit_cap=config.cap("final_logit_softcapping"),
        layer_embedding=embedding,
    )


def _configs_by_kind(config: Config, slides: list[bool]) -> tuple[Config, Config]:
    """Of full layers and of local ones. transformers saves the `global` keys layer by layer."""
    if not config.has("per_layer_config"):
        full = {"head_dim": config.integer("global_head_dim", 512)}
        if config.has("num_global_key_value_heads") and config.flag("attention_k_eq_v"):
            full["num_key_value_heads"] = config.integer("num_global_key_value_heads")
        return config.changed(full), config
    listed = config.nested("per_layer_config")
    own = {str(key).lstrip("0") or "0": listed.nested(key).values for key in listed.values}
    changes = [own.get(str(index), {}) for index in config.layers]
    by_kind = dict(zip(slides, changes, strict=True))
    for is_local, each in zip(slides, changes, strict=True):
        if each != by_kind[is_local] or each.keys() - _BY_LAYER:
            way_out = f"only {' and '.join(_BY_LAYER)} may differ, and only by the kind of layer"
            config.refuse("per_layer_config", way_out)
    return config.changed(by_kind[False]), config.changed(by_kind.get(True, {}))


def _kv_layers(config: Config, slides: list[bool]) -> list[int | None]:
    """A layer that shares K and V reads those of the last layer of its kind that has its own."""
    owners = len(slides) - config.integer("num_kv_shared_layers", 0, least=0, most=len(slides))
    last = {is_local: index for index, is_local in enumerate(slides[:owners])}
    if len(last) < len(set(slides)):
        config.reject("num_kv_shared_layers", "few enough to leave a layer of each kind")
    return [None if index < owners else last[is_local] for index, is_local in enumerate(slides)]


def _with_experts(config: Config, at: Module, dense: spec.MlpSpec) -> spec.ParallelSpec:
    sparse = experts(
        config,
        at,
        count_keys=("num_experts",),
        top_k_key="top_k_experts",
        activation_key=_ACTIVATION,
        channels=config.integer("moe_intermediate_size", config.get("expert_intermediate_size")),
        renormalizes=True,
        router="router.proj",
        router_norm=at.vector("router.scale", factor=config.integer("hidden_size") ** -0.5),
        expert_factors=at.vector("router.per_expert_scale"),
    )
    return spec.ParallelSpec(
        mlp=dense,
        after_mlp=at.norm("post_feedforward_layernorm_1"),
        before_experts=at.norm("pre_feedforward_layernorm_2"),
        experts=sparse,
        after_experts=at.norm("post_feedforward_layernorm_2"),
    )


def _layer_embedding(config: Config, at: Module) -> spec.LayerEmbeddingSpec | None:
    """The sum of its two terms is divided by √2."""
    width = config.integer("hidden_size_per_layer_input", least=0)
    if not width:
        return None
    if config.integer("vocab_size_per_layer_input", 262144) != config.integer("vocab_size"):
        config.refuse("vocab_size_per_layer_input", "it must equal vocab_size")
    return spec.LayerEmbeddingSpec(
        width=width,
        table=(at / "embed_tokens_per_layer").wide(),
        table_factor=(width / 2) ** 0.5,
        projection=at.linear("per_layer_model_projection"),
        projection_factor=config.integer("hidden_size") ** -0.5,
        norm=at.vector("per_layer_projection_norm.weight", factor=0.5**0.5),
    )


def _inlet(config: Config, at: Module) -> spec.InletSpec:
    return spec.InletSpec(
        activation=activation(config, _ACTIVATION),
        gate=at.linear("per_layer_input_gate"),
        out=at.linear("per_layer_projection"),
        after=at.norm("post_per_layer_input_norm"),
    )
