"""From deltas to the bodies of answers, whole or as server-sent events."""

import abc
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, ClassVar, TypeVar

from msgspec import Raw
from msgspec.json import encode

from octavo._reply.events import Arguments, CallBegun, Event, Reasoning, Text
from octavo._reply.parser import ReplyParser
from octavo._server.protocol import logprobs
from octavo._server.protocol.choices import Choice, Delta
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.order import Order
from octavo._text.tokenizer import Pieces, Tokenizer

_T = TypeVar("_T")
_Json = dict[str, Any]
_DONE = b"data: [DONE]\n\n"
_FEW_TOKENS = 2**14
_TOKENS_LIKE_A_SCORED_ONE = 64


class Answer(abc.ABC):
    """A body comes in pieces, to be sent in turn, since joining them would double its memory."""

    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _STREAMED_OBJECT: ClassVar[str]

    def __init__(
        self, order: Order, request_id: str, model_name: str, tokenizer: Tokenizer | None
    ) -> None:
        options = order.form.stream_options
        self.usage_in_every_event = bool(options.include_usage and options.continuous_usage_stats)
        self._usage_at_end = options.include_usage
        self._order = order
        self._tokenizer = tokenizer
        self._is_abandoned = False
        self._prompt_logprobs: dict[str, Raw] = {}
        head = {
            "id": f"{self._ID_PREFIX}-{request_id}",
            "object": self._STREAMED_OBJECT if order.form.stream else self._OBJECT,
            "created": int(time.time()),
            "model": model_name,
        }
        self._head = encode(head)[:-1] + b',"choices":['
        if tokenizer is None:
            self._names = Pieces(lambda token: b"token_id:%d" % token)
            self._shown = Pieces(lambda _: b"")
        else:
            self._names = tokenizer.pieces(skip_special_tokens=False)
            self._shown = tokenizer.pieces(skip_special_tokens=order.params.skip_special_tokens)

    def abandon(self) -> None:
        """Makes a thread that is writing this out give up."""
        self._is_abandoned = True

    def is_slow(self, deltas: Sequence[Delta]) -> bool:
        """Whether writing these out takes long enough to pause other streams."""
        form, params = self._order.form, self._order.params
        tokens = sum(len(delta.token_ids) for delta in deltas)
        if form.echo or form.return_token_ids or form.return_prompt_logprobs:
            tokens += sum(len(d.choice.request.prompt.token_ids) for d in deltas if d.is_first)
        is_scored = params.logprobs is not None or params.prompt_logprobs is not None
        return tokens * (_TOKENS_LIKE_A_SCORED_ONE if is_scored else 1) > _FEW_TOKENS

    def whole(self, deltas: Sequence[Delta], usage: _Json) -> list[bytes]:
        """Each delta holds the whole of its choice."""
        pieces = [piece for d in self._while_wanted(deltas) for piece in (b",", self._choice(d))]
        return [self._head, *pieces[1:], b'],"usage":%b}' % encode(usage)]

    def events(self, deltas: Sequence[Delta], usage: _Json | None) -> list[bytes]:
        return [self._event(self._choice(delta), usage) for delta in self._while_wanted(deltas)]

    def last_events(self, usage: _Json) -> bytes:
        return (self._event(b"", usage) if self._usage_at_end else b"") + _DONE

    @staticmethod
    def error_events(error: ApiError) -> bytes:
        return b"data: %b\n\n%b" % (error.body(), _DONE)

    def _event(self, choice: bytes, usage: _Json | None) -> bytes:
        return b'data: %b%b],"usage":%b}\n\n' % (self._head, choice, encode(usage))

    def _choice(self, delta: Delta) -> bytes:
        choice = {
            "index": delta.choice.index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **self._content(delta),
        }
        form, request = self._order.form, delta.choice.request
        if form.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if delta.is_first:
                choice["prompt_token_ids"] = request.prompt.token_ids
        if form.return_prompt_logprobs:
            if request.id not in self._prompt_logprobs:
                scores = self._while_wanted(delta.choice.leader.prompt_scores())
                names = self._names if self._tokenizer else None
                self._prompt_logprobs[request.id] = logprobs.prompt_logprobs(names, scores)
            choice["prompt_logprobs"] = self._prompt_logprobs[request.id]
        return encode(choice)

    def _while_wanted(self, items: Iterable[_T]) -> Iterator[_T]:
        for item in items:
            if self._is_abandoned:
                raise CancelledError
            yield item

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
        self._offsets: dict[int, logprobs.Offsets] = {}
        self._echoes: dict[str, tuple[str, logprobs.Columns]] = {}

    def _content(self, delta: Delta) -> _Json:
        choice, echoed, prompt_columns = delta.choice, "", None
        if self._order.form.echo and delta.is_first:
            if choice.request.id not in self._echoes:
                self._echoes[choice.request.id] = self._echo(choice)
            echoed, prompt_columns = self._echoes[choice.request.id]
        if delta.logprobs is None:
            return {"text": echoed + delta.text, "logprobs": None}

        if delta.is_first:
            self._offsets[choice.index] = logprobs.Offsets(len(echoed))
        offsets = (self._offsets[choice.index].next(self._shown[t]) for t in delta.token_ids)
        scores = self._while_wanted(delta.logprobs)
        columns = logprobs.completion_logprobs(self._names, delta.token_ids, scores, offsets)
        return {
            "text": echoed + delta.text,
            "logprobs": prompt_columns + columns if prompt_columns else columns,
        }

    def _echo(self, choice: Choice) -> tuple[str, logprobs.Columns]:
        """The prompt's text and log-probabilities, which all its choices share."""
        assert self._tokenizer is not None
        prompt, params = choice.request.prompt, self._order.params
        if prompt.text is None:
            skip = params.skip_special_tokens
            shares = self._tokenizer.decode_each(prompt.token_ids, skip_special_tokens=skip)
            text = b"".join(shares).decode(errors="replace")
        else:
            shares, text = self._tokenizer.align(prompt.token_ids, prompt.text), prompt.text
        if params.logprobs is None:
            return text, logprobs.Columns()
        scores = self._while_wanted([None, *choice.leader.prompt_scores()])
        offsets = map(logprobs.Offsets().next, shares)
        return text, logprobs.completion_logprobs(self._names, prompt.token_ids, scores, offsets)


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
            "delta" if self._order.form.stream else "message": message,
            "logprobs": None,
        }
        if delta.logprobs is not None:
            count = self._order.params.logprobs or 0
            scores = self._while_wanted(delta.logprobs)
            choice["logprobs"] = logprobs.chat_logprobs(self._names, delta.token_ids, scores, count)
        if not self._parsers:
            message["content"] = delta.text
            return choice

        parser = self._parsers[delta.choice.index]
        message |= self._parts(parser.feed(delta.text, is_last=delta.finish_reason is not None))
        if parser.num_calls and delta.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _parts(self, events: Sequence[Event]) -> _Json:
        content = "".join(event.text for event in events if isinstance(event, Text))
        message: _Json = {"content": content}
        if reasoning := "".join(event.text for event in events if isinstance(event, Reasoning)):
            message["reasoning"] = reasoning
        calls: dict[int, _Json] = {}
        for event in events:
            if isinstance(event, CallBegun):
                calls[event.index] = self._call(event)
            elif isinstance(event, Arguments):
                more = {"index": event.index, "function": {"arguments": ""}}
                calls.setdefault(event.index, more)["function"]["arguments"] += event.text
        if calls:
            message["tool_calls"] = list(calls.values())
        if not content and (calls or self._order.form.stream):
            message["content"] = None
        return message

    def _call(self, call: CallBegun) -> _Json:
        return {
            **({"index": call.index} if self._order.form.stream else {}),
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": call.name, "arguments": ""},
        }
