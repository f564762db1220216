"""gpt-oss: sinks, a window in every other layer, biases everywhere, and a clamped SwiGLU."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import ClampedSwiglu, LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, experts, pre_norm_layer
from octavo._families._rope import rope


@family(
    "GptOssForCausalLM",
    head_dim=64,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    num_experts_per_tok=4,
    sliding_window=128,
    attention_bias=True,
    swiglu_limit=7.0,
    swiglu_alpha=1.702,
    rope_parameters={"rope_type": "yarn", "factor": 32.0, "truncate": False}
    | {"original_max_position_embeddings": 4096},
)
def gpt_oss(config: Config, weights: Weights) -> ModelSpec:
    biased = config.flag("attention_bias")
    windows = config.windows(lambda index: index % 2 == 0)
    clamp = ClampedSwiglu(
        limit=config.positive("swiglu_limit"), slope=config.positive("swiglu_alpha")
    )

    def layer(index: int, at: Module) -> LayerSpec:
        sinks = at.vector("self_attn.sinks")
        mixer = attention(
            config, at, qkv_bias=biased, out_bias=biased, window=windows[index], sinks=sinks
        )
        feed = experts(
            config,
            at / "mlp",
            channels=config.integer("intermediate_size"),
            renormalizes=True,
            router="router",
            is_interleaved=True,
            is_transposed=True,
            clamp=clamp,
            router_bias=at.bias("mlp.router"),
            gate_up_bias=at.vector("mlp.experts.gate_up_proj_bias", is_interleaved=True),
            down_bias=at.vector("mlp.experts.down_proj_bias"),
        )
        return pre_norm_layer(at, mixer, feed)

    return decoder(config, weights, layer, [rope(config, theta=150000)])
