"""vLLM's `speculative_config`, checked."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from octavo import _checks
from octavo._core.engine import MAX_DRAFTS, MAX_LOOKUP
from octavo._vllm.rules import announce_no_effect

_OTHER_NAMES = {
    "ngram_gpu": "ngram",
    "[ngram]": "ngram",
    "qwen3_5_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
}
_COMMON_KEYS = ("method", "model", "num_speculative_tokens", "adaptive")
_OWN_KEYS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("revision", "quantization"),
    "eagle3": ("revision",),
    "mtp": ("quantization",),
}
_NO_EFFECT = {
    "draft_tensor_parallel_size": "a drafter is shared among the ranks as the model is",
    "enforce_eager": "a drafter runs in CUDA graphs if the model does",
    "max_model_len": "a drafter serves every length that the model does",
    "attention_backend": "Octavo chooses among its own kernels",
    "moe_backend": "Octavo chooses among its own kernels",
    "disable_padded_drafter_batch": "Octavo pads a drafter's batches in one way",
    "use_local_argmax_reduction": "only the first rank has a drafter's logits",
    "draft_sample_method": "a drafter samples as its request does, with the same noise",
    "enable_adaptive_verification": "the key adaptive decides that, and is true by default",
    "code_revision": "no model's code is ever run",
}
_USUAL_DRAFTS = 5
_USUAL_LOOKUP = (2, 8)


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str
    max_drafts: int
    is_adaptive: bool
    lookup: tuple[int, int]
    """The shortest and the longest n-gram."""
    model: str | os.PathLike[str]
    """Empty for a method that needs none."""
    revision: str | None
    quantization: str | None
    given: Mapping[str, Any] = field(hash=False)
    """The keys that were not left to their defaults."""

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "SpeculativeConfig":
        """None stands for a key's default."""
        given = {key: value for key, value in config.items() if value is not None}
        method = _method(given)
        for key in given:
            if key not in (*_COMMON_KEYS, *_OWN_KEYS[method], *_NO_EFFECT):
                keys = ", ".join((*_COMMON_KEYS, *_OWN_KEYS[method]))
                raise ValueError(f"{_name(key)} is not supported; the method {method} takes {keys}")
        for key in given.keys() & {"revision", "quantization"}:
            if not isinstance(given[key], str):
                _checks.reject(_name(key), "a string", given[key])
        if method == "mtp" and "quantization" in given:
            _checks.choice(_name("quantization"), given["quantization"], ("fp8",))
        drafts = given.get("num_speculative_tokens", _USUAL_DRAFTS)
        return cls(
            method=method,
            max_drafts=_checks.integer(_name("num_speculative_tokens"), drafts, 1, MAX_DRAFTS),
            is_adaptive=_checks.flag(_name("adaptive"), given.get("adaptive", True)),
            lookup=_lookup(given),
            model=_model(given, method),
            revision=given.get("revision"),
            quantization=given.get("quantization"),
            given=given,
        )

    def announce_ignored(self) -> None:
        for key in filter(_NO_EFFECT.__contains__, self.given):
            announce_no_effect(_name(key), _NO_EFFECT[key])


def _name(key: str) -> str:
    return f"speculative_config's {key}"


def _method(given: Mapping[str, Any]) -> str:
    model = given.get("model")
    implied = "ngram" if model in ("ngram", "[ngram]") else None if model is None else "draft_model"
    method = given.get("method", implied)
    return _checks.choice(_name("method"), _OTHER_NAMES.get(str(method), method), _OWN_KEYS)


def _model(given: Mapping[str, Any], method: str) -> str | os.PathLike[str]:
    model = given.get("model")
    if method in ("ngram", "mtp"):
        if model not in (None, method, f"[{method}]"):
            _checks.reject(_name("model"), f"left out with the method {method}", model)
        return ""
    if not isinstance(model, str | os.PathLike):
        _checks.reject(_name("model"), f"a hub name or a folder with the method {method}", model)
    return model


def _lookup(given: Mapping[str, Any]) -> tuple[int, int]:
    """Where only one end is given, it is the other too."""
    keys = [key for key in _OWN_KEYS["ngram"] if key in given]
    ends = [_checks.integer(_name(key), given[key], 1, MAX_LOOKUP) for key in keys] or _USUAL_LOOKUP
    if ends[0] > ends[-1]:
        _checks.reject(_name(keys[0]), f"at most prompt_lookup_max ({ends[-1]})", ends[0])
    return ends[0], ends[-1]
