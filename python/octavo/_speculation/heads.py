"""Draft heads: one layer that reads a model's hidden states, and guesses a token further."""

import array
import dataclasses
from collections.abc import Mapping
from typing import Any

from octavo._checkpoint.config import ModelConfig, is_draft_head
from octavo._checkpoint.fields import Fields
from octavo._checkpoint.modules import Module, Weights
from octavo._core import spec
from octavo._core.model import StoredTensor
from octavo._families import Config
from octavo._families._parts import attention, mlp
from octavo._families._rope import rope

EAGLE3_ROOT = "eagle3"
"""An EAGLE-3 head's tensors have no common prefix, and are given this one."""

_MTP_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_EAGLE3_LACKS = ("mlp_bias", "quantization_config")
_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


class _MtpWeights(Weights):
    @property
    def decoder(self) -> Module:
        return Module(self, "mtp")

    @property
    def head(self) -> Module:
        return Module(self, "lm_head")


def head_in_fp8(model: spec.ModelSpec) -> spec.WeightSpec | None:
    """The model's output head, rounded while it loads. None if it is stored in 4 or 8 bits."""
    table = model.head.table or model.embedding.table
    is_narrow = table.packing or table.quantize or table.tensors[0].scales
    return None if is_narrow else spec.WeightSpec(tensors=table.tensors, quantize=True)


def mtp(
    model: ModelConfig, weights: Weights, head: spec.WeightSpec | None = None
) -> spec.ModelSpec:
    """Qwen3.5's multi-token prediction: one more layer of full attention, under `mtp`.

    Without a `head` of its own, it borrows the model's.
    """
    if model.model_type not in _MTP_FAMILIES:
        raise ValueError(
            f"the method mtp is for Qwen3.5 and Qwen3-Next, but the model is {model.model_type}; "
            "use ngram, draft_model or eagle3"
        )
    if model.fields.integer("mtp_num_hidden_layers", 1, least=0) != 1:
        model.fields.refuse("mtp_num_hidden_layers", "the method mtp takes one layer")
    own = _MtpWeights(**{f.name: getattr(weights, f.name) for f in dataclasses.fields(weights)})
    if own.tensors and not (own.decoder / "fc").has_weight():
        raise ValueError("the checkpoint has no MTP layer (mtp.fc.weight); use another method")
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    alone = model.family.describe(model.fields.changed(one_layer), own)
    return spec.ModelSpec(
        vocab_size=alone.vocab_size,
        hidden_size=alone.hidden_size,
        dtype=alone.dtype,
        norm_epsilon=alone.norm_epsilon,
        ropes=alone.ropes,
        layers=alone.layers,
        head=spec.HeadSpec(norm=alone.head.norm, table=head),
        fusion=spec.FusionSpec(
            embedding_norm=own.decoder.norm("pre_fc_norm_embedding", offset=1),
            hidden_norm=own.decoder.norm("pre_fc_norm_hidden", offset=1),
            projection=(own.decoder / "fc").as_stored(),
            borrows_head=head is None,
        ),
    )


def eagle3(stored: Fields, model: spec.ModelSpec, weights: Weights) -> spec.ModelSpec:
    """`stored` is the head's config.json, in its authors' format or in that of speculators."""
    config = _eagle3_config(stored)
    root = Module(weights, EAGLE3_ROOT)
    at = root / ("midlayer" if root.find("midlayer.hidden_norm.weight") else "layers.0")
    # A config made from the model's keeps its model_type, even if the head's layer is Llama's.
    is_qwen = (at / "self_attn.q_norm").has_weight()
    biased = config.flag("attention_bias")
    layer = spec.LayerSpec(
        mixer=attention(
            config, at, qkv_bias=biased, out_bias=biased and not is_qwen, qk_norm=is_qwen
        ),
        before_feed=at.norm("post_attention_layernorm"),
        feed=mlp(config, at / "mlp"),
    )
    vocab_size = config.integer("vocab_size")
    rows = config.integer("draft_vocab_size", vocab_size, most=vocab_size)
    taps = _taps(config, len(model.layers))
    normed_taps = range(len(taps) if config.flag("fc_norm") else 0)
    return spec.ModelSpec(
        vocab_size=vocab_size,
        hidden_size=config.integer("hidden_size"),
        dtype=weights.dtype,
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        embedding=spec.EmbeddingSpec(table=(root / "embed_tokens").wide()),
        ropes=[rope(config)],
        layers=[layer] * len(config.layers),
        head=spec.HeadSpec(
            norm=root.norm("norm"),
            table=(root / "lm_head").wide(),
            logits=spec.LogitRule(factor=config.positive("logit_scale", 1)),
            tokens=_tokens_of_rows(weights.tensors, rows) if rows < vocab_size else [],
        ),
        fusion=spec.FusionSpec(
            taps=taps,
            tap_norms=[root.norm(f"fc_norm.{tap}") for tap in normed_taps],
            taps_norm=root.norm("input_norm")
            if config.flag("norm_before_fc")
            else spec.VectorSpec(),
            taps_projection=(root / "fc").wide(),
            embedding_norm=at.norm("input_layernorm"),
            hidden_norm=at.norm("hidden_norm"),
            norms_residual=config.flag("norm_before_residual"),
            norms_output=config.flag("norm_output"),
            borrows_embedding=not (root / "embed_tokens").has_weight(),
            borrows_head=rows == vocab_size and not (root / "lm_head").has_weight(),
        ),
    )


def _eagle3_config(stored: Fields) -> Config:
    if stored.text("speculators_model_type", "eagle3") != "eagle3":
        stored.refuse("speculators_model_type", "Octavo has eagle3")
    if not is_draft_head(stored):
        stored.fail("this is no EAGLE-3 head; name one, or use the method draft_model")
    values: dict[str, Any] = {"model_type": "llama", "max_position_embeddings": 2048}
    if stored.has("transformer_layer_config"):
        values |= {"norm_before_residual": True, **stored.nested("transformer_layer_config").values}
    for more in (stored.nested("eagle_config"), stored.nested("spec_config"), stored):
        values |= {key: value for key, value in more.values.items() if value is not None}
    config = Config(values, stored.source, max_model_len=None, has_vision=False)
    if config.text("model_type") not in ("llama", "qwen3"):
        config.refuse("model_type", "an EAGLE-3 head's layer must be Llama's or Qwen3's")
    unlike = [key for key in _EAGLE3_LACKS if config.get(key)]
    if not config.flag("use_aux_hidden_state", True):
        unlike.append("use_aux_hidden_state")
    if any(config.slides(lambda _: False)):
        unlike.append("layer_types")
    if config.get("target_hidden_size") not in (None, config.integer("hidden_size")):
        unlike.append("target_hidden_size")
    if config.flag("fc_norm") and config.flag("norm_before_fc"):
        config.refuse("fc_norm", "an EAGLE-3 head may have that or norm_before_fc, but not both")
    for key in unlike:
        config.refuse(key, "Octavo's EAGLE-3 heads lack it")
    return config


def _taps(config: Config, layers: int) -> list[int]:
    """The layers whose inputs the head reads: by default an early, a middle and a late one."""
    after_outputs = [layer + 1 for layer in config.integers("target_layer_ids")]
    named = config.integers(_TAPS_KEY) or after_outputs or config.integers("layer_ids")
    return sorted(named or (2, layers // 2, layers - 3))


def _tokens_of_rows(tensors: Mapping[str, StoredTensor], rows: int) -> list[int]:
    """`d2t` holds each row's token less its index."""
    if not tensors:
        return list(range(rows))
    offsets = tensors.get(f"{EAGLE3_ROOT}.d2t")
    codes = {"I64": "q", "int32": "i"}
    if offsets is None or offsets.dtype not in codes or offsets.shape != [rows]:
        raise ValueError(
            f"the EAGLE-3 head needs a tensor d2t of {rows} integers, one for each row of lm_head"
        )
    numbers = array.array(codes[offsets.dtype])
    numbers.frombytes(offsets.read(rows * numbers.itemsize))
    tokens = [row + offset for row, offset in enumerate(numbers)]
    if not 0 <= min(tokens) <= max(tokens) < 2**31:
        raise ValueError("the EAGLE-3 head's d2t names tokens that are in no vocabulary")
    return tokens
