"""generation_config.json: a model's end tokens, and the sampling that its makers recommend."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.files import ModelFiles
from octavo._options import EngineOptions
from octavo._sampling import SamplingParams

_log = logging.getLogger("octavo")

_FILE = "generation_config.json"
# The keys of a model's own file, and the arguments of `SamplingParams` that they set.
_MODELS_KEYS = {
    **{key: key for key in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
}
# The user may set more. To read these from the model would change what programs already get.
_USERS_KEYS = _MODELS_KEYS | {
    key: key for key in ("presence_penalty", "frequency_penalty", "skip_special_tokens")
}


@dataclass(frozen=True)
class GenerationConfig:
    end_token_ids: list[int]
    sampling: dict[str, Any]
    """Arguments of `SamplingParams`."""
    max_tokens_limit: int | None
    """The user's own `max_new_tokens`, which no request to a server may exceed."""


def read_generation_config(files: ModelFiles, options: EngineOptions) -> GenerationConfig:
    """`generation_config="vllm"` drops the file's sampling, but an answer must still end."""
    is_folder = options.generation_config not in ("auto", "vllm")
    stored = (
        Fields.read(_in_folder(options.generation_config)) if is_folder else files.fields(_FILE)
    )
    overrides = Fields(options.override_generation_config or {}, "override_generation_config")
    for key in overrides.values.keys() - _USERS_KEYS.keys() - {"do_sample", "eos_token_id"}:
        _log.warning("override_generation_config: %s has no effect", key)
    end_ids = (overrides if overrides.has("eos_token_id") else stored).token_ids("eos_token_id")
    if overrides.has("do_sample"):
        stored = replace(stored, values={**stored.values, "do_sample": None})
    models = _sampling(stored, _MODELS_KEYS) if options.generation_config == "auto" else {}
    users = (_sampling(stored, _USERS_KEYS) if is_folder else {}) | _sampling(
        overrides, _USERS_KEYS
    )
    return GenerationConfig(end_ids, models | users, users.get("max_tokens"))


def _in_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser() / _FILE
    if not path.is_file():
        raise FileNotFoundError(
            f"generation_config must be auto, vllm or a folder with a {_FILE}, not {str(folder)!r}"
        )
    return path


def _sampling(config: Fields, keys: dict[str, str]) -> dict[str, Any]:
    values = {name: config.get(key) for key, name in keys.items() if config.has(key)}
    if not config.flag("do_sample", True):
        values["temperature"] = 0.0
    try:
        SamplingParams(**values)
    except ValueError as error:
        config.fail(str(error))
    return values
