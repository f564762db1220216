"""What completions and chat share: `n` choices, in a body or in a stream of chunks."""

import abc
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Raw, Struct
from msgspec.json import encode

from octavo._core import engine as native
from octavo._server.dialects.dialect import Dialect
from octavo._server.options import ServerOptions
from octavo._server.protocol import logprobs
from octavo._server.protocol.answer import Answer
from octavo._server.protocol.bodies import Format, GeneratingBody
from octavo._server.protocol.choices import Delta, Usage
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Conversation, Generation, Json
from octavo._server.protocol.order import Order
from octavo._text.tokenizer import Pieces, Tokenizer

Alternatives = Annotated[int, Meta(ge=0, le=native.MAX_LOGPROBS)]
_DONE = b"data: [DONE]\n\n"


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _JsonSchema(Struct):
    schema: Json | None = None
    strict: bool | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def format(self) -> Format:
        if self.type == "json_schema" and self.json_schema is None:
            raise ApiError(400, "response_format lacks its json_schema", "response_format")
        given = self.json_schema or _JsonSchema()
        return Format(type=self.type, schema=given.schema, strict=given.strict)


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What an answer holds besides the generated text."""

    model_name: str
    tokenizer: Tokenizer | None
    stream_options: _StreamOptions
    token_ids: bool
    tokens_as_ids: bool
    prompt_logprobs: bool


class ChoosingBody(GeneratingBody, kw_only=True):
    n: int | None = None
    max_tokens: int | None = None
    prompt_logprobs: int | None = None
    response_format: _ResponseFormat | None = None
    stream_options: _StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    def choices_of(
        self, input: Conversation | Sequence[str | list[int]], sampling: Mapping[str, Any]
    ) -> Generation:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
        own = {"n": self.n, "prompt_logprobs": self.prompt_logprobs, **sampling}
        form = self.response_format.format() if self.response_format else None
        generation = self.generation(input, own, ("response_format", form))
        delivery = replace(generation.delivery, repeats_prompt=self.return_token_ids)
        return replace(generation, delivery=delivery)

    def extras(self, options: ServerOptions, tokenizer: Tokenizer | None) -> Extras:
        as_ids = self.return_tokens_as_token_ids
        return Extras(
            model_name=options.model_names[0],
            tokenizer=tokenizer,
            stream_options=self.stream_options or _StreamOptions(),
            token_ids=self.return_token_ids,
            tokens_as_ids=options.return_tokens_as_token_ids if as_ids is None else as_ids,
            prompt_logprobs=self.prompt_logprobs is not None,
        )


class ChoicesAnswer(Answer):
    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _STREAMED_OBJECT: ClassVar[str]

    def __init__(
        self, extras: Extras, order: Order, request_id: str, *, include_reasoning: bool = True
    ) -> None:
        super().__init__(order, include_reasoning=include_reasoning)
        options = extras.stream_options
        self.usage_in_every_event = bool(options.include_usage and options.continuous_usage_stats)
        self._extras = extras
        self._prompt_logprobs: dict[str, Raw] = {}
        head = {
            "id": f"{self._ID_PREFIX}-{request_id}",
            "object": self._STREAMED_OBJECT if order.delivery.stream else self._OBJECT,
            "created": int(time.time()),
            "model": extras.model_name,
        }
        self._head = encode(head)[:-1] + b',"choices":['
        if extras.tokenizer is None or extras.tokens_as_ids:
            self._names = Pieces(lambda token: b"token_id:%d" % token)
        else:
            self._names = extras.tokenizer.pieces(skip_special_tokens=False)

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> list[bytes]:
        pieces = [piece for d in self._while_wanted(deltas) for piece in (b",", self._choice(d))]
        return [self._head, *pieces[1:], b'],"usage":%b}' % _usage(usage)]

    def events(self, deltas: Sequence[Delta], usage: Usage | None) -> list[bytes]:
        return [self._event(self._choice(delta), usage) for delta in self._while_wanted(deltas)]

    def last_events(self, usage: Usage) -> list[bytes]:
        has_usage = self._extras.stream_options.include_usage
        return [self._event(b"", usage), _DONE] if has_usage else [_DONE]

    def error_events(self, error: ApiError) -> bytes:
        return b"data: %b\n\n%b" % (Dialect.error_body(error), _DONE)

    def _event(self, choice: bytes, usage: Usage | None) -> bytes:
        counts = b"null" if usage is None else _usage(usage)
        return b'data: %b%b],"usage":%b}\n\n' % (self._head, choice, counts)

    def _choice(self, delta: Delta) -> bytes:
        choice = {
            "index": delta.choice.index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **self._content(delta),
        }
        extras, request = self._extras, delta.choice.request
        if extras.token_ids:
            choice["token_ids"] = delta.token_ids
            if delta.is_first:
                choice["prompt_token_ids"] = request.prompt.token_ids
        if extras.prompt_logprobs:
            if request.id not in self._prompt_logprobs:
                scores = self._while_wanted(delta.choice.leader.prompt_scores())
                tokenizer = extras.tokenizer
                names = tokenizer.pieces(skip_special_tokens=False) if tokenizer else None
                self._prompt_logprobs[request.id] = logprobs.prompt_logprobs(names, scores)
            choice["prompt_logprobs"] = self._prompt_logprobs[request.id]
        return encode(choice)

    @abc.abstractmethod
    def _content(self, delta: Delta) -> Json:
        """The fields of a choice that differ between the routes."""


def _usage(usage: Usage) -> bytes:
    return encode(
        {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
    )
