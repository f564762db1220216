"""Prompts and conversations, tokenised and checked against the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from octavo import _checks
from octavo._checks import BadInput
from octavo._model import Model
from octavo._text.chat import ChatOptions
from octavo._text.messages import Message
from octavo._text.quoting import unquote

PromptInput = str | Mapping[str, Any]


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


def encode_prompts(model: Model, inputs: Sequence[PromptInput]) -> list[Prompt]:
    """The texts among `inputs` are tokenised together, on all cores."""
    contents = [_content(prompt) for prompt in inputs]
    texts = [content for content in contents if isinstance(content, str)]
    encoded = iter(model.require_tokenizer("a text prompt").encode(texts) if texts else ())
    return [
        Prompt(content, next(encoded)) if isinstance(content, str) else Prompt(None, content)
        for content in contents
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


def _too_long(length: int, limit: int, cause: str, option: str) -> PromptTooLong:
    """Clients know this error by the words that OpenAI begins it with."""
    error = PromptTooLong(
        f"This model's maximum context length is {limit} tokens. However, the prompt has "
        f"{length} tokens, {cause} {limit}, and one token must be generated; "
        f"shorten the prompt, or raise {option}"
    )
    error.length, error.most = length, min(limit, length - 1)
    return error


def _content(prompt: object) -> str | list[int]:
    match prompt:
        case {"prompt_token_ids": _, **others} | {"prompt": _, **others} if others:
            raise BadInput(f"a prompt dict takes one key; leave out {', '.join(map(str, others))}")
        case {"prompt_token_ids": ids}:
            return _checks.token_ids("prompt_token_ids", ids)
        case str(text) | {"prompt": str(text)}:
            return text
    _checks.reject("a prompt", 'a string or {"prompt_token_ids": [...]}', prompt)
