"""Prompts and conversations, tokenised and checked against the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from octavo import _checks
from octavo._checks import BadInput
from octavo._model import Model
from octavo._text.chat import ChatOptions
from octavo._text.messages import Message
from octavo._text.quoting import unquote
from octavo.inputs import PromptType

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")


class PromptTooLong(BadInput):
    length = 0
    most = 0
    """The limit that `length` is past."""


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: list[int]
    cache_salt: str = ""
    """Only prompts with equal salts share cached prefixes."""
    priority: int = 0
    """Lower goes first."""


def encode_prompts(model: Model, inputs: Sequence[PromptType]) -> list[Prompt]:
    """The texts among `inputs` are tokenised together, on all cores."""
    given = [_given(prompt) for prompt in inputs]
    texts = [prompt.text or "" for prompt, has_ids in given if not has_ids]
    encoded = iter(model.require_tokenizer("a text prompt").encode(texts) if texts else ())
    return [
        prompt if has_ids else replace(prompt, token_ids=next(encoded)) for prompt, has_ids in given
    ]


def encode_chats(
    model: Model,
    conversations: Sequence[Sequence[Message]],
    options: ChatOptions,
    *,
    add_special_tokens: bool = False,
) -> list[Prompt]:
    """A template writes its own special tokens, so by default no second BOS is added."""
    tokenizer = model.require_tokenizer("chat")
    texts = [tokenizer.chat_template.render(messages, options) for messages in conversations]
    encoded = tokenizer.encode_rendered(texts, add_special_tokens=add_special_tokens)
    return list(map(Prompt, map(unquote, texts), encoded))


def check_prompt(model: Model, prompt: Prompt) -> None:
    length = len(prompt.token_ids)
    if length == 0:
        raise BadInput("the prompt is empty; give it at least one token")
    if length >= model.max_model_len:
        raise _too_long(length, model.max_model_len, "max_model_len is", "max_model_len")
    if length > (capacity := model.engine.info().token_capacity):
        raise _too_long(length, capacity, "the whole cache holds", "num_gpu_blocks_override")
    _checks.in_vocabulary("the prompt", prompt.token_ids, model.vocab_size)


def with_priority(model: Model, prompt: Prompt, priority: object) -> Prompt:
    checked = _checks.integer("priority", priority, -(2**63), 2**63 - 1)
    if checked and not model.has_priorities:
        raise BadInput(
            f"priority is {checked}, but requests start in order of arrival; "
            "leave it out, or set scheduling_policy (--scheduling-policy) to priority"
        )
    return replace(prompt, priority=checked)


def _too_long(length: int, limit: int, cause: str, option: str) -> PromptTooLong:
    """Clients know this error by the words that OpenAI begins it with."""
    error = PromptTooLong(
        f"This model's maximum context length is {limit} tokens. However, the prompt has "
        f"{length} tokens, {cause} {limit}, and one token must be generated; "
        f"shorten the prompt, or raise {option}"
    )
    error.length, error.most = length, min(limit, length - 1)
    return error


def _given(prompt: Any) -> tuple[Prompt, bool]:
    """The prompt, and whether it came with its ids."""
    match prompt:
        case str(text):
            return Prompt(text, []), False
        case [int(), *_]:
            return Prompt(None, _checks.token_ids("a prompt", prompt)), True
        case {"prompt_token_ids": ids}:
            return _from_dict(prompt, _checks.token_ids("prompt_token_ids", ids)), True
        case {"prompt": str()}:
            return _from_dict(prompt, []), False
    expected = 'a string, a list of token ids or {"prompt_token_ids": [...]}'
    _checks.reject("a prompt", expected, prompt)


def _from_dict(prompt: Mapping[object, object], token_ids: list[int]) -> Prompt:
    if others := [str(key) for key in prompt if key not in _PROMPT_KEYS]:
        raise BadInput(
            f"a prompt dict takes {', '.join(_PROMPT_KEYS)}; leave out {', '.join(others)}"
        )
    text, salt = prompt.get("prompt"), prompt.get("cache_salt") or ""
    if text is not None and not isinstance(text, str):
        _checks.reject("prompt", "a string", text)
    if not isinstance(salt, str) or not salt.isprintable():
        _checks.reject("cache_salt", "printable text", salt)
    return Prompt(text, token_ids, salt)
