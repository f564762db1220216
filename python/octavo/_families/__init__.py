"""Model families. Each module here turns one `model_type`'s config.json into a `ModelSpec`."""

import functools
import importlib
import pkgutil
from typing import NamedTuple

from octavo._families._family import Config, Family

__all__ = ["WITH_VISION", "Config", "Family", "families"]


class WithVision(NamedTuple):
    """A text model beside a vision tower, which is not loaded."""

    architecture: str
    text_model: str
    """Unless `text_config` names another."""
    is_tied: bool = True
    """Whether the output head is, unless the config says."""


WITH_VISION = {
    "gemma3": WithVision("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": WithVision("Gemma4ForConditionalGeneration", "gemma4_text"),
    "mistral3": WithVision("Mistral3ForConditionalGeneration", "mistral"),
    "qwen3_5": WithVision("Qwen3_5ForConditionalGeneration", "qwen3_5_text", False),
    "qwen3_5_moe": WithVision("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", False),
}


@functools.cache
def families() -> dict[str, Family]:
    """By `model_type`, which is also the name of the module and of the family in it."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
    return {name: getattr(importlib.import_module(f"{__name__}.{name}"), name) for name in names}
