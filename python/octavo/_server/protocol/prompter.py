"""From conversations and texts to tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from octavo._model import Model
from octavo._requests.prompts import Prompt, encode_chats
from octavo._server.options import ServerOptions
from octavo._server.protocol.errors import refusing_as
from octavo._server.protocol.generation import Conversation, Truncation
from octavo._text.chat import ChatOptions


class Prompter:
    """Any thread may call it; tokenising is slow."""

    def __init__(self, model: Model, options: ServerOptions) -> None:
        self._model = model
        self._options = options

    def conversation(self, conversation: Conversation, add_special_tokens: bool = False) -> Prompt:
        options = ChatOptions(
            template=self._options.chat_template,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            tools=conversation.tools or None,
            variables=self._variables(conversation),
            special_tokens_in_messages=self._options.special_tokens_in_messages,
            how_to_replace="start the server with --chat-template",
        )
        chats = [conversation.messages]
        with refusing_as("invalid_conversation"):
            prompts = encode_chats(
                self._model, chats, options, add_special_tokens=add_special_tokens
            )
        return prompts[0]

    def prompts(self, inputs: Sequence[str | list[int]], add_special_tokens: bool) -> list[Prompt]:
        texts = [each for each in inputs if isinstance(each, str)]
        encoded = iter(self._encode(texts, add_special_tokens) if texts else ())
        return [
            Prompt(each, next(encoded)) if isinstance(each, str) else Prompt(None, each)
            for each in inputs
        ]

    def truncate(
        self, prompt: Prompt, truncation: Truncation, max_tokens: int, add_special_tokens: bool
    ) -> Prompt:
        """The tokens that the tokenizer put around a text, such as BOS, stay if there is room."""
        tokens, most = prompt.token_ids, truncation.tokens
        if most == -1:
            most = max(self._model.max_model_len - max_tokens, 1)
        if len(tokens) <= most:
            return prompt
        head, tail = self._added() if add_special_tokens and prompt.text is not None else (0, 0)
        if head + tail > most:
            head = tail = 0
        head, tail = (head, most - head) if truncation.side == "left" else (most - tail, tail)
        return replace(prompt, text=None, token_ids=tokens[:head] + tokens[len(tokens) - tail :])

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        """The server's defaults fill in what the request leaves unset or null."""
        variables = dict(conversation.variables)
        if (effort := conversation.reasoning_effort) is not None:
            variables.setdefault("enable_thinking", effort != "none")
            variables["reasoning_effort"] = effort
        for name, value in self._options.default_chat_template_kwargs.items():
            if variables.get(name) is None:
                variables[name] = value
        return variables

    def _added(self) -> tuple[int, int]:
        """How many tokens the tokenizer puts before a text, and after it."""
        (bare,), (framed,) = (self._encode(["a"], special) for special in (False, True))
        head = framed.index(bare[0])
        return head, len(framed) - head - len(bare)

    def _encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        tokenizer = self._model.require_tokenizer("a text prompt")
        return tokenizer.encode(texts, add_special_tokens=add_special_tokens)
