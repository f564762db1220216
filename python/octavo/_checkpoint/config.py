"""config.json: which family it names, and the model that this makes of it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.files import ModelFiles
from octavo._checkpoint.modules import Weights
from octavo._checkpoint.quantization import Quantization, read_quantization
from octavo._checkpoint.unread import Watched, refuse_unread, unknown
from octavo._core.spec import ModelSpec
from octavo._families import WITH_VISION, Config, Family, families

_log = logging.getLogger("octavo")

# With these a null means "none", or "one for each head". Any other null stands for the default.
_NULL_IS_A_VALUE = (
    "sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "num_key_value_heads",
)
# What a config with a vision tower says of the whole model, over what its text_config says.
_OF_THE_WHOLE = (
    "eos_token_id",
    "tie_word_embeddings",
    "dtype",
    "torch_dtype",
    "quantization_config",
    "compression_config",
)
# An override of one of these rules replaces the list that transformers made from it, and saved.
_LISTS_BY_RULE = {
    "use_sliding_window": "layer_types",
    "max_window_layers": "layer_types",
    "sliding_window_pattern": "layer_types",
    "full_attention_interval": "layer_types",
    "no_rope_layer_interval": "no_rope_layers",
}
_UNSCALED = ("rope_theta", "partial_rotary_factor")
_KINDS = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    family: Family
    fields: Config
    outline: ModelSpec
    """The model before any tensor is seen: its sizes are final, but not its tensors' names."""
    dtype: str | None
    quantization: Quantization | None
    end_token_ids: list[int]

    @property
    def max_positions(self) -> int:
        return min(rope.max_positions for rope in self.outline.ropes)

    def describe(self, weights: Weights) -> ModelSpec:
        return self.family.describe(self.fields, weights)


def read_config(
    files: ModelFiles, overrides: Mapping[str, Any] | None = None, max_model_len: int | None = None
) -> ModelConfig:
    stored, changes = Fields.read(files.require("config.json")), dict(overrides or {})
    if is_draft_head(stored):
        _refuse_draft_head(files.name, stored)
    model_type = _model_type(_override(stored, changes))
    if has_vision := model_type in WITH_VISION:
        stored, changes = (
            _text_model(stored, WITH_VISION[model_type].is_tied),
            _flatten(Fields(changes, "hf_overrides")),
        )
        model_type = stored.text("model_type", WITH_VISION[model_type].text_model)
        if model_type not in families():
            stored.refuse("model_type", _way_out())
    family, merged = families()[model_type], _override(stored, changes)
    given = {k: v for k, v in merged.values.items() if v is not None or k in _NULL_IS_A_VALUE}
    values = Watched({**family.defaults, **given})
    config = Config(values, merged.source, max_model_len, has_vision)

    outline = family.describe(config, Weights())
    refuse_unread(config, values.looked_up, outline)
    try:
        outline.validate()
    except ValueError as error:
        config.fail(str(error).removeprefix("model: "))
    dtype_key = "dtype" if config.has("dtype") else "torch_dtype"
    model = ModelConfig(
        model_type=model_type,
        family=family,
        fields=config,
        outline=outline,
        dtype=config.text(dtype_key, "").removeprefix("torch.") or None,
        quantization=read_quantization(config, files.fields),
        end_token_ids=config.token_ids("eos_token_id"),
    )
    for key in changes.keys() - values.looked_up - {"architectures", "model_type"}:
        _log.warning("hf_overrides: %s has no effect on this model", key)
    if keys := unknown(given.keys() - values.looked_up - changes.keys()):
        _log.warning(
            "%s: Octavo does not know %s, and runs the model as if that were absent",
            *(stored.source, ", ".join(map(repr, keys))),
        )
    return model


def is_draft_head(stored: Fields) -> bool:
    is_marked = stored.has("draft_vocab_size") or stored.has("speculators_model_type")
    return is_marked or "eagle3" in str(stored.get("architectures")).lower()


def _refuse_draft_head(name: str, stored: Fields) -> NoReturn:
    verifier = stored.nested("speculators_config").nested("verifier")
    model = verifier.text("name_or_path", "the model that it drafts for")
    raise ValueError(f"{name} is a draft head; load {model}, and pass the head as spec_model")


def _model_type(config: Fields) -> str:
    known = {each.architecture: name for name, each in (families() | WITH_VISION).items()}
    if not config.get("architectures"):
        if config.text("model_type") not in known.values():
            config.refuse("model_type", _way_out())
        return config.text("model_type")
    match config.get("architectures"):
        case [str(name), *_] if name in known:
            return known[name]
    config.refuse("architectures", _way_out())


def _way_out() -> str:
    names = sorted(each.architecture for each in (families() | WITH_VISION).values())
    return f"Octavo runs {', '.join(names)}"


def _text_model(config: Fields, is_tied: bool) -> Fields:
    """Beside a vision tower, the whole config has the last word on whether the head is tied."""
    text = config.nested("text_config")
    is_tied = is_tied or text.flag("tie_word_embeddings")
    whole = {key: config.get(key) for key in _OF_THE_WHOLE if config.has(key)}
    return Fields({**text.values, "tie_word_embeddings": is_tied, **whole}, text.source)


def _flatten(overrides: Fields) -> dict[str, Any]:
    """An override of the text model may stand in `text_config` or beside it."""
    beside = {key: value for key, value in overrides.values.items() if key != "text_config"}
    return {**beside, **overrides.nested("text_config").values}


def _override(config: Fields, overrides: Mapping[str, Any]) -> Fields:
    """An override also beats the other spellings of its key in the file."""
    values = dict(config.values)
    if "torch_dtype" in overrides:
        values.pop("dtype", None)
    if "rope_parameters" in overrides:
        values.pop("rope_scaling", None)
    if "rope_parameters" in values and overrides.keys() & {"rope_scaling", "rope_parameters"}:
        stored = config.nested("rope_parameters")
        by_kind = {kind: _unscaled(stored.nested(kind)) for kind in _KINDS if stored.has(kind)}
        values.update(_unscaled(stored), rope_parameters=by_kind)
    for key in overrides.keys() & _UNSCALED:
        for place in ("rope_parameters", "rope_scaling"):
            if values.get(place):
                values[place] = _without(key, Fields(values, config.source).nested(place))
    for rule in overrides.keys() & _LISTS_BY_RULE:
        values.pop(_LISTS_BY_RULE[rule], None)
    source = f"{config.source} with hf_overrides" if overrides else config.source
    return Fields({**values, **overrides}, source)


def _unscaled(rope: Fields) -> dict[str, Any]:
    return {key: rope.get(key) for key in _UNSCALED if rope.has(key)}


def _without(key: str, rope: Fields) -> dict[str, Any]:
    """Where each kind of layer has a rope, `key` is that of the layers that see all keys."""
    if rope.has("full_attention"):
        return {**rope.values, "full_attention": _without(key, rope.nested("full_attention"))}
    return {**rope.values, key: None}
