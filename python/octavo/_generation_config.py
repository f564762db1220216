"""generation_config.json: a model's end tokens, and the sampling that its makers recommend."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.files import ModelFiles
from octavo._options import EngineOptions
from octavo._sampling import SamplingParams

_log = logging.getLogger("octavo")

_FILE = "generation_config.json"
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# The file's keys, and the arguments of `SamplingParams` that they set.
_ARGUMENTS = {
    **{key: key for key in ("temperature", "top_p", "top_k", "min_p", *_PENALTIES)},
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class GenerationConfig:
    end_token_ids: list[int]
    sampling: dict[str, Any]
    """Arguments of `SamplingParams`."""


def read_generation_config(files: ModelFiles, options: EngineOptions) -> GenerationConfig:
    """`generation_config="vllm"` drops the file's sampling, but an answer must still end."""
    if options.generation_config in ("auto", "vllm"):
        stored = files.fields(_FILE)
    else:
        stored = Fields.read(_in_folder(Path(options.generation_config)))
    overrides = Fields(options.override_generation_config or {}, "override_generation_config")
    for key in overrides.values.keys() - _ARGUMENTS.keys() - {"do_sample", "eos_token_id"}:
        _log.warning("override_generation_config: %s has no effect", key)
    end_ids = (overrides if overrides.has("eos_token_id") else stored).token_ids("eos_token_id")
    if options.generation_config == "vllm":
        return GenerationConfig(end_ids, _sampling(overrides))
    if overrides.has("do_sample"):
        stored = replace(stored, values={**stored.values, "do_sample": None})
    return GenerationConfig(end_ids, _sampling(stored) | _sampling(overrides))


def _in_folder(folder: Path) -> Path:
    path = folder.expanduser() / _FILE
    if not path.is_file():
        raise FileNotFoundError(
            f"generation_config must be auto, vllm or a folder with a {_FILE}, not {str(folder)!r}"
        )
    return path


def _sampling(config: Fields) -> dict[str, Any]:
    values = {name: config.get(key) for key, name in _ARGUMENTS.items() if config.has(key)}
    if not config.flag("do_sample", True):
        values["temperature"] = 0.0
    try:
        SamplingParams(**values)
    except ValueError as error:
        config.fail(str(error))
    return values
