"""Prompts and conversations, tokenised and checked against the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from octavo import _checks
from octavo._model import Model
from octavo._text.chat import ChatOptions, Message

PromptInput = str | Mapping[str, Any]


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
    model: Model, conversations: Sequence[Sequence[Message]], options: ChatOptions
) -> list[Prompt]:
    tokenizer = model.require_tokenizer("chat")
    texts = [tokenizer.chat_template.render(messages, options) for messages in conversations]
    # The template writes the special tokens, so the tokenizer must not add a second BOS.
    return list(map(Prompt, texts, tokenizer.encode(texts, add_special_tokens=False)))


def check_prompt(model: Model, prompt: Prompt) -> None:
    length = len(prompt.token_ids)
    if length == 0:
        raise ValueError("the prompt is empty; give it at least one token")
    if length >= model.max_model_len:
        raise ValueError(
            f"the prompt has {length} tokens, but max_model_len is {model.max_model_len} and one "
            "token must be generated; shorten the prompt, or raise max_model_len"
        )
    _checks.in_vocabulary("the prompt", prompt.token_ids, model.vocab_size)


def _content(prompt: object) -> str | list[int]:
    match prompt:
        case {"prompt_token_ids": _, **others} | {"prompt": _, **others} if others:
            raise ValueError(
                f"a prompt dict takes one key; leave out {', '.join(map(str, others))}"
            )
        case {"prompt_token_ids": ids}:
            return _checks.token_ids("prompt_token_ids", ids)
        case str(text) | {"prompt": str(text)}:
            return text
    _checks.reject("a prompt", 'a string or {"prompt_token_ids": [...]}', prompt)
