"""Qwen3.5: three layers of the gated delta rule to each of gated attention."""

from collections.abc import Callable

from octavo._checkpoint.modules import Module, Weights
from octavo._core import spec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp, pre_norm_layer
from octavo._families._rope import rope

# These give images' positions. A text's are the same in every section, which leaves plain RoPE.
_IMAGE_KEYS = ("mrope_section", "mrope_interleaved")


@family(
    "Qwen3_5ForCausalLM",
    num_key_value_heads=4,
    head_dim=256,
    max_position_embeddings=32768,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_conv_kernel_dim=4,
)
def qwen3_5_text(config: Config, weights: Weights) -> spec.ModelSpec:
    return hybrid(config, weights, lambda _, at: mlp(config, at))


def hybrid(
    config: Config,
    weights: Weights,
    feed: Callable[[int, Module], spec.MlpSpec | spec.ExpertsSpec],
    *,
    is_fused: bool = False,
) -> spec.ModelSpec:
    """Gains are stored less 1, except those of the delta rule's norm."""
    period, biased = config.integer("full_attention_interval", 4), config.flag("attention_bias")
    window = config.integer("sliding_window", 0, least=0)
    others = ["linear_attention", "sliding_attention"] if window else ["linear_attention"]
    kinds = config.kinds(others, lambda index: (index + 1) % period != 0)

    def layer(index: int, at: Module) -> spec.LayerSpec:
        if kinds[index] == "linear_attention":
            delta = _delta(config, at / "linear_attn", is_fused)
            return pre_norm_layer(at, delta, feed(index, at / "mlp"), norm_offset=1)
        mixer = attention(
            config,
            at,
            qkv_bias=biased,
            out_bias=biased,
            qk_norm=True,
            norm_offset=1,
            is_gated=config.flag("attn_output_gate", True),
            window=window if kinds[index] == "sliding_attention" else 0,
        )
        return pre_norm_layer(at, mixer, feed(index, at / "mlp"), norm_offset=1)

    ropes = [rope(config, share=0.25, own_keys=_IMAGE_KEYS)]
    return decoder(config, weights, layer, ropes, norm_offset=1)


def _delta(config: Config, at: Module, is_fused: bool) -> spec.DeltaSpec:
    """Fused projections hold their sections a key head at a time."""
    for key in ("hidden_act", "output_gate_type"):
        if config.text(key, "silu") not in ("silu", "swish"):
            config.refuse(key, "Octavo's gated delta rule has silu")
    shape = spec.DeltaShape(
        key_heads=config.integer("linear_num_key_heads"),
        value_heads=config.integer("linear_num_value_heads"),
        key_dim=config.integer("linear_key_head_dim", most=spec.MAX_DELTA_HEAD_DIM),
        value_dim=config.integer("linear_value_head_dim", most=spec.MAX_DELTA_HEAD_DIM),
        taps=config.integer("linear_conv_kernel_dim", most=spec.MAX_DELTA_TAPS),
    )
    if shape.value_heads % shape.key_heads:
        config.reject("linear_num_value_heads", "a multiple of linear_num_key_heads")
    if is_fused:
        qkvz = at.linear("in_proj_qkvz", is_interleaved=True)
        ba = at.as_stored("in_proj_ba", is_interleaved=True)
    else:
        qkvz, ba = at.linear("in_proj_qkv", "in_proj_z"), at.as_stored("in_proj_b", "in_proj_a")
    return spec.DeltaSpec(
        shape=shape,
        qkvz=qkvz,
        ba=ba,
        convolution=at.vector("conv1d.weight"),
        log_rates=at.vector("A_log"),
        step_bias=at.vector("dt_bias"),
        norm=at.norm("norm"),
        out=at.linear("out_proj"),
    )
