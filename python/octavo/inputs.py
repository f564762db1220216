"""The forms that a prompt may take."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class _Options(TypedDict, total=False):
    cache_salt: str
    """Only prompts with equal salts share cached prefixes."""


class TextPrompt(_Options):
    prompt: str


class _TokensOptions(_Options, total=False):
    prompt: str
    """The text that the tokens spell. It is only passed on to the output."""


class TokensPrompt(_TokensOptions):
    prompt_token_ids: list[int]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt | Mapping[str, Any]
