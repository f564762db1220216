"""From deltas to the bodies of answers, whole or as server-sent events."""

import abc
import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec.json import encode

from octavo._server.protocol import logprobs
from octavo._server.protocol.bodies import StreamOptions
from octavo._server.protocol.choices import Delta
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.reader import Order
from octavo._server.protocol.reply.parser import Call, Parts, ReplyParser
from octavo._text.tokenizer import Pieces, Tokenizer

_Json = dict[str, Any]
_DONE = b"data: [DONE]\n\n"
_FEW_SCORED_TOKENS = 256


class Answer(abc.ABC):
    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _STREAMED_OBJECT: ClassVar[str]

    def __init__(
        self, order: Order, request_id: str, model_name: str, tokenizer: Tokenizer | None
    ) -> None:
        options = order.body.stream_options or StreamOptions()
        self.usage_in_every_event = bool(options.include_usage and options.continuous_usage_stats)
        self._usage_at_end = options.include_usage
        self._order = order
        self._head = {
            "id": f"{self._ID_PREFIX}-{request_id}",
            "object": self._STREAMED_OBJECT if order.body.stream else self._OBJECT,
            "created": int(time.time()),
            "model": model_name,
        }
        if tokenizer is None:
            self._names = Pieces(lambda token: b"token_id:%d" % token)
            self._shown = Pieces(lambda _: b"")
        else:
            self._names = tokenizer.pieces(skip_special_tokens=False)
            self._shown = tokenizer.pieces(skip_special_tokens=order.params.skip_special_tokens)

    def is_slow(self, deltas: Sequence[Delta]) -> bool:
        """Whether writing these out takes long enough to pause other streams."""
        params = self._order.params
        repeats_prompt = self._order.echo or params.prompt_logprobs is not None
        if repeats_prompt and any(delta.is_first for delta in deltas):
            return True
        if params.logprobs is None:
            return False
        return sum(len(delta.token_ids) for delta in deltas) > _FEW_SCORED_TOKENS

    def whole(self, deltas: Sequence[Delta], usage: _Json) -> bytes:
        """Each delta holds the whole of its choice."""
        choices = [self._choice(delta) for delta in deltas]
        return encode({**self._head, "choices": choices, "usage": usage})

    def events(self, deltas: Sequence[Delta], usage: _Json | None) -> bytes:
        return b"".join([self._event([self._choice(delta)], usage) for delta in deltas])

    def last_events(self, usage: _Json) -> bytes:
        return (self._event([], usage) if self._usage_at_end else b"") + _DONE

    @staticmethod
    def error_events(error: ApiError) -> bytes:
        return b"data: %b\n\n%b" % (error.body(), _DONE)

    def _event(self, choices: list[_Json], usage: _Json | None) -> bytes:
        return b"data: %b\n\n" % encode({**self._head, "choices": choices, "usage": usage})

    def _choice(self, delta: Delta) -> _Json:
        choice = {
            "index": delta.choice.index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **self._content(delta),
        }
        body = self._order.body
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if delta.is_first:
                choice["prompt_token_ids"] = delta.choice.request.prompt.token_ids
        if body.prompt_logprobs is not None:
            scores = delta.choice.leader.prompt_logprobs() or ()
            choice["prompt_logprobs"] = logprobs.prompt_logprobs(scores)
        return choice

    @abc.abstractmethod
    def _content(self, delta: Delta) -> _Json:
        """The fields of a choice that differ between the routes."""


class CompletionAnswer(Answer):
    _ID_PREFIX = "cmpl"
    _OBJECT = _STREAMED_OBJECT = "text_completion"

    def __init__(
        self, order: Order, request_id: str, model_name: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(order, request_id, model_name, tokenizer)
        self._logprobs: dict[int, logprobs.CompletionLogprobs] = {}

    def _content(self, delta: Delta) -> _Json:
        choice, echoed = delta.choice, ""
        echoes = self._order.echo and delta.is_first
        if echoes:
            prompt = choice.request.prompt
            echoed = self._shown.text(prompt.token_ids) if prompt.text is None else prompt.text
        if delta.logprobs is None:
            return {"text": echoed + delta.text, "logprobs": None}

        if delta.is_first:
            self._logprobs[choice.index] = logprobs.CompletionLogprobs(self._names, self._shown)
        scores = self._logprobs[choice.index]
        if echoes:
            scores.extend(choice.request.prompt.token_ids, choice.leader.prompt_logprobs() or ())
            scores.offset = len(echoed)
        scores.extend(delta.token_ids, delta.logprobs)
        return {"text": echoed + delta.text, "logprobs": scores.take()}


class ChatAnswer(Answer):
    _ID_PREFIX = "chatcmpl"
    _OBJECT = "chat.completion"
    _STREAMED_OBJECT = "chat.completion.chunk"

    def __init__(
        self, order: Order, request_id: str, model_name: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(order, request_id, model_name, tokenizer)
        count = 0 if order.layout.is_plain() else order.params.n
        self._parsers = [ReplyParser(order.layout) for _ in range(count)]

    def _content(self, delta: Delta) -> _Json:
        # The role travels with the first token. Sent sooner, it would pass for that token.
        message: _Json = {"role": "assistant"} if delta.is_first else {}
        choice: _Json = {
            "delta" if self._order.body.stream else "message": message,
            "logprobs": None,
        }
        if delta.logprobs is not None:
            count = self._order.params.logprobs or 0
            scores = logprobs.chat_logprobs(self._names, delta.token_ids, delta.logprobs, count)
            choice["logprobs"] = scores
        if not self._parsers:
            message["content"] = delta.text
            return choice

        parser = self._parsers[delta.choice.index]
        message |= self._parts(parser.feed(delta.text, is_last=delta.finish_reason is not None))
        if parser.num_calls and delta.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _parts(self, parts: Parts) -> _Json:
        message: _Json = {"content": parts.content}
        if parts.reasoning:
            message["reasoning"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [self._call(call) for call in parts.calls]
        if not parts.content and (parts.calls or self._order.body.stream):
            message["content"] = None
        return message

    def _call(self, call: Call) -> _Json:
        return {
            **({"index": call.position} if self._order.body.stream else {}),
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
