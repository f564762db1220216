"""Octavo's keys in vLLM's `--additional-config`."""

from typing import Any

CHOICES = {"octavo_math": ("exact", "fast"), "octavo_page_order": ("auto", "vllm")}


def option(vllm_config: Any, name: str) -> Any:
    """The user's choice, or else the first."""
    extra, choices = vllm_config.additional_config, CHOICES[name]
    value = extra.get(name, choices[0]) if isinstance(extra, dict) else choices[0]
    if value not in choices:
        raise ValueError(f"--additional-config: {name} is {value!r}, but must be one of {choices}")
    return value
