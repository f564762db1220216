"""The engine's options, declared once for `LLM` and for the command line."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from octavo import _checks
from octavo._core.engine import MAX_LOGPROBS
from octavo._speculation.config import SpeculativeConfig
from octavo._vllm.keywords import judge_keyword

_Kind = Literal[
    "path", "file", "folder", "text", "count", "length", "integer", "share", "ms", "seconds",
    "gib", "flag", "object", "layers",
]  # fmt: skip
# vLLM's names, and the formats that each stands for.
QUANTIZATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("fp8", "fp8_per_tensor", "fp8_per_channel"), ("fp8",)),
    **{name: (name,) for name in ("fbgemm_fp8", "compressed-tensors")},
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("modelopt",)),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), ("mxfp4",)),
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq",)),
    **dict.fromkeys(("auto-round", "inc"), ("auto-round",)),
    "moe_wna16": ("awq", "gptq"),
}
_SPECULATIVE_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_LAYER_KINDS = ("sliding_window", "full_attention")


@dataclass(frozen=True)
class Option:
    """How an option is checked, and described to people."""

    kind: _Kind
    help: str
    choices: Sequence[str]


def _option(default: Any, kind: _Kind, help: str, choices: Sequence[str] = ()) -> Any:
    return dataclasses.field(default=default, metadata={"option": Option(kind, help, choices)})


@dataclass
class EngineOptions:
    model: str | os.PathLike[str]
    tokenizer: str | os.PathLike[str] | None = _option(  # noqa: RUF009 (it makes a field)
        None, "path", "a hub name or folder to take the tokenizer from"
    )
    revision: str | None = _option(None, "text", "the model's branch, tag or commit on the hub")
    tokenizer_revision: str | None = _option(None, "text", "the same for the tokenizer")
    download_dir: str | os.PathLike[str] | None = _option(  # noqa: RUF009
        None, "folder", "where files from the hub are kept, in place of the hub's own cache"
    )
    device: str = _option(
        "auto", "text", "auto takes a GPU if there is one", ("auto", "cpu", "cuda")
    )
    dtype: str = _option(
        "auto", "text", "the type of all that is not FP8", ("auto", "bfloat16", "float16", "half")
    )
    quantization: str | None = _option(
        None,
        "text",
        "fp8 quantises 16-bit weights while loading; a quantised checkpoint needs no flag",
    )
    kv_cache_dtype: str = _option(
        "auto", "text", "auto is the model's 16-bit type", ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")
    )
    kv_scales: str | os.PathLike[str] | None = _option(  # noqa: RUF009
        None, "file", "an FP8 cache's scales, from `octavo calibrate`"
    )
    kv_cache_dtype_skip_layers: Sequence[int | str] | None = _option(
        None, "layers", "layers that keep a 16-bit cache: numbers, sliding_window or full_attention"
    )
    attention_math: str = _option(
        "exact", "text", "fast may multiply prompt chunks in FP8", ("exact", "fast")
    )
    batch_invariant: bool = _option(
        False,
        "flag",
        "answers on a GPU have the same bits in any batch (or VLLM_BATCH_INVARIANT=1)",
    )
    load_format: str = _option(
        "auto", "text", "dummy makes random weights", ("auto", "safetensors", "dummy")
    )
    hf_overrides: Mapping[str, Any] | None = _option(
        None, "object", "values that replace those in config.json"
    )
    skip_tokenizer_init: bool = _option(False, "flag", "work with token ids alone")
    generation_config: str | os.PathLike[str] = _option(  # noqa: RUF009
        "auto", "folder", "the source of sampling defaults: auto is the model, and vllm is none"
    )
    override_generation_config: Mapping[str, Any] | None = _option(
        None, "object", "sampling defaults that replace those"
    )
    max_logprobs: int = _option(
        MAX_LOGPROBS, "integer", "the most alternatives that a request may ask for at each token"
    )

    max_model_len: int | Literal["auto"] | None = _option(
        None, "length", "the most tokens in a prompt and its output; auto is as many as fit"
    )
    max_num_batched_tokens: int | None = _option(None, "count", "the most tokens in one step")
    target_itl_ms: float | None = _option(
        None, "ms", "sizes prompt chunks so that 99 of 100 pauses between tokens stay under this"
    )
    max_num_seqs: int = _option(256, "count", "the most completions that run at once")
    scheduling_policy: str = _option(
        "fcfs", "text", "priority lets requests bring one; lower goes first", ("fcfs", "priority")
    )
    enable_chunked_prefill: bool = _option(True, "flag", "mix chunks of prompts with decodes")
    enable_prefix_caching: bool = _option(True, "flag", "reuse the pages of repeated prefixes")
    kv_offloading_size: float = _option(
        0, "gib", "pinned host memory that keeps the prefixes which the device evicts; 0 is none"
    )
    block_size: int = _option(16, "count", "tokens in a page of the cache")
    num_gpu_blocks_override: int | None = _option(
        None, "count", "pages in the cache for each layer, on any device"
    )
    gpu_memory_utilization: float = _option(
        0.9, "share", "the share of a GPU's memory, or of the host's available memory, to use"
    )
    speculative_config: Mapping[str, Any] | None = _option(
        None, "object", "speculative decoding: its method, model, num_speculative_tokens and more"
    )
    spec_method: str | None = _option(
        None, "text", "that method: ngram, draft_model, eagle3 or mtp"
    )
    spec_model: str | os.PathLike[str] | None = _option(  # noqa: RUF009
        None, "path", "that model: a hub name or a folder"
    )
    spec_tokens: int | None = _option(None, "count", "that number: the most drafts in a step")
    seed: int = _option(0, "integer", "seeds the requests that have no seed of their own")
    step_timeout: float | None = _option(
        None, "seconds", "after which a step counts as hung (default: 300, in a server or on a GPU)"
    )

    enforce_eager: bool = _option(False, "flag", "never capture steps in CUDA graphs")
    trust_remote_code: bool = _option(False, "flag", "accepted; no model's code is ever run")
    tensor_parallel_size: int = _option(1, "count", "GPUs, or CPU ranks, that share the model")

    @classmethod
    def from_keywords(cls, model: Any, keywords: Mapping[str, Any]) -> "EngineOptions":
        """Checks every keyword. None stands for the default."""
        if not isinstance(model, str | os.PathLike):
            _checks.reject("model", "a hub name or a folder", model)
        known = cls.described()
        for name in keywords:
            if name not in known:
                judge_keyword(name, keywords[name], known)
        given = {name: keywords[name] for name in known if keywords.get(name) is not None}
        if "batch_invariant" not in given:
            given["batch_invariant"] = _is_set("VLLM_BATCH_INVARIANT")
        return cls(model, **{name: _checked(name, known[name], given[name]) for name in given})

    @classmethod
    def described(cls) -> dict[str, Option]:
        return {f.name: f.metadata["option"] for f in dataclasses.fields(cls) if f.metadata}

    def speculation(self) -> SpeculativeConfig | None:
        config = dict(self.speculative_config or {})
        for name, key in _SPECULATIVE_KEYS.items():
            if getattr(self, name) is None:
                continue
            if config.get(key) is not None:
                raise ValueError(
                    f"{name} and speculative_config's {key} exclude each other; leave one out"
                )
            config[key] = getattr(self, name)
        return SpeculativeConfig.read(config) if config else None

    def __post_init__(self) -> None:
        self.speculation()
        if self.quantization not in (None, *QUANTIZATIONS):
            raise ValueError(
                f"quantization={self.quantization!r} is not supported; "
                f"leave it out, or use one of {', '.join(QUANTIZATIONS)}"
            )
        if not 0 <= self.max_logprobs <= MAX_LOGPROBS:
            expected = f"from 0 to {MAX_LOGPROBS}, the most that Octavo reports"
            _checks.reject("max_logprobs", expected, self.max_logprobs)
        if self.tokenizer is not None and self.skip_tokenizer_init:
            raise ValueError("tokenizer and skip_tokenizer_init exclude each other; leave one out")


def _is_set(variable: str) -> bool:
    return _checks.choice(variable, os.environ.get(variable) or "0", ("0", "1")) == "1"


def _checked(name: str, option: Option, value: object) -> Any:
    match option.kind:
        case "text" if option.choices:
            # A torch dtype prints as torch.bfloat16.
            return _checks.choice(name, str(value).removeprefix("torch."), option.choices)
        case "text" if not isinstance(value, str):
            _checks.reject(name, "a string", value)
        case "path" if not isinstance(value, str | os.PathLike):
            _checks.reject(name, "a hub name or a folder", value)
        case "file" if not isinstance(value, str | os.PathLike):
            _checks.reject(name, "the path of a file", value)
        case "folder" if not isinstance(value, str | os.PathLike):
            _checks.reject(name, "the path of a folder", value)
        case "layers":
            return _layers(name, value)
        case "object" if not isinstance(value, Mapping):
            _checks.reject(name, "a dict", value)
        case "length" if value in ("auto", -1):
            return "auto"
        case "count" | "length":
            return _checks.integer(name, value, 1, _checks.INT32_MAX)
        case "integer":
            return _checks.integer(name, value)
        case "share":
            return _checks.real(name, value, "in (0, 1]", lambda share: 0 < share <= 1)
        case "ms" | "seconds":
            return _checks.real(name, value, "above 0", lambda time: time > 0)
        case "gib":
            return _checks.real(name, value, "0 or more GiB", lambda size: size >= 0)
        case "flag":
            return _checks.flag(name, value)
    return value


def _layers(name: str, value: object) -> list[int | str]:
    """vLLM's users give numbers as strings. A string may also list several, with commas."""
    entries = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = [word for entry in entries for word in re.findall(r"[^\s,]+", str(entry))]
    if not all(word.isdecimal() or word in _LAYER_KINDS for word in words):
        _checks.reject(name, f"a list of layers' numbers, {' or '.join(_LAYER_KINDS)}", value)
    return [int(word) if word.isdecimal() else word for word in words]
