"""From a request's body to work for the engine. Any thread may call it; tokenising is slow."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from octavo import _checks
from octavo._core.grammar import Grammar
from octavo._model import Model
from octavo._requests.batch import make_batch
from octavo._requests.prompts import Prompt
from octavo._requests.request import Request, RequestMaker
from octavo._sampling import SamplingParams
from octavo._server.options import ServerOptions
from octavo._server.protocol import bodies
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.reply.grammar import reply_grammar
from octavo._server.protocol.reply.layout import THINK_CLOSER, THINK_OPENER, Layout
from octavo._server.protocol.reply.request import read_layout
from octavo._structured import StructuredOutputsParams
from octavo._text.chat import ChatOptions

_B = TypeVar("_B", bound=bodies.Body)


@dataclass(frozen=True)
class Order:
    """What one call to a generating route asks for."""

    body: bodies.Generation
    params: SamplingParams
    requests: list[Request]
    """One for each prompt."""
    grammar: Grammar | None
    """It must pass `compile_grammar`, which can be slow, before the requests are submitted."""
    echo: bool = False
    prompt_only: bool = False
    """max_tokens was 0. The engine draws one token all the same, and the answer leaves it out."""
    layout: Layout = field(default_factory=Layout)


class Reader:
    """Its methods raise `ApiError`, or ValueError for a bad value."""

    def __init__(self, model: Model, options: ServerOptions) -> None:
        self._model = model
        self._options = options
        self._maker = RequestMaker(model, options.seed)
        self._grammars = self._maker.grammars
        if options.reasoning_parser is not None:
            _check_think_tokens(model)
        if model.tokenizer is not None and model.end_token_ids:
            self._grammars.vocabulary()  # Now, while there is no stream for it to pause.

    def completion(self, data: bytes) -> Order:
        body = self._read(data, bodies.CompletionBody)
        prompt_only = body.echo and body.max_tokens == 0
        own = {"max_tokens": 1 if prompt_only else body.max_tokens, "logprobs": body.logprobs}
        if body.echo:
            self._model.require_tokenizer("echo")
            if body.prompt_logprobs is None:
                own["prompt_logprobs"] = body.logprobs
        params = self._params(body, own, default_max_tokens=16)

        inputs = _listed_prompts(body.prompt)
        self._check_count(len(inputs), params.n)
        texts = [each for each in inputs if isinstance(each, str)]
        encoded = iter(self._encode(texts, body.add_special_tokens) if texts else ())
        prompts = [
            Prompt(each, next(encoded), body.cache_salt)
            if isinstance(each, str)
            else Prompt(None, each, body.cache_salt)
            for each in inputs
        ]
        grammar = None
        if params.structured_outputs is not None:
            grammar = self._grammars.for_answer(params.structured_outputs, body.cache_salt)
        requests = self._requests(prompts, params, grammar)
        return Order(body, params, requests, grammar, body.echo, prompt_only)

    def chat(self, data: bytes) -> Order:
        body = self._read(data, bodies.ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        own = {
            "max_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
        }
        params = self._params(body, own, default_max_tokens=None)
        self._check_count(1, params.n)
        text = self._render(body)
        layout = read_layout(body, text, self._options)
        tokenizer = self._model.require_tokenizer("chat")
        if any(tokenizer.markers.get(name) in tokenizer.special_ids for name in layout.markers()):
            params.skip_special_tokens = False
        lark = reply_grammar(layout, params.structured_outputs, tokenizer.markers)
        grammar = None if lark is None else self._grammars.from_lark(lark, body.cache_salt)

        (token_ids,) = self._encode([text], body.add_special_tokens)
        requests = self._requests([Prompt(text, token_ids, body.cache_salt)], params, grammar)
        return Order(body, params, requests, grammar, layout=layout)

    def render_completion(self, data: bytes) -> list[dict[str, Any]]:
        """The tokens that each prompt would have. vllm-router chooses a replica by them."""
        return [{"token_ids": each.prompt.token_ids} for each in self.completion(data).requests]

    def render_chat(self, data: bytes) -> dict[str, Any]:
        return {"token_ids": self.chat(data).requests[0].prompt.token_ids}

    def tokenize(self, data: bytes) -> dict[str, Any]:
        body = self._read(data, bodies.TokenizeBody)
        if (body.prompt is None) == (body.messages is None):
            raise ApiError(400, "give either prompt or messages", "prompt")
        text = self._render(body) if body.prompt is None else body.prompt
        special = body.add_special_tokens
        (tokens,) = self._encode([text], body.messages is None if special is None else special)
        pieces = self._model.require_tokenizer("/tokenize").pieces(skip_special_tokens=False)
        return {
            "count": len(tokens),
            "max_model_len": self._model.max_model_len,
            "tokens": tokens,
            "token_strs": [pieces.text([t]) for t in tokens] if body.return_token_strs else None,
        }

    def detokenize(self, data: bytes) -> dict[str, Any]:
        body = self._read(data, bodies.DetokenizeBody)
        _checks.in_vocabulary("tokens", body.tokens, self._model.vocab_size)
        pieces = self._model.require_tokenizer("/detokenize").pieces(skip_special_tokens=False)
        return {"prompt": pieces.text(body.tokens)}

    def check_model(self, name: str | None) -> None:
        if name and name not in self._options.model_names:
            served = ", ".join(self._options.model_names)
            raise ApiError(404, f"the model {name[:200]!r} is not served; use {served}", "model")

    def _read(self, data: bytes, kind: type[_B]) -> _B:
        body = bodies.read_body(data, kind)
        self.check_model(body.model)
        return body

    def _params(
        self, body: bodies.Generation, own: dict[str, Any], default_max_tokens: int | None
    ) -> SamplingParams:
        if body.stream and body.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
        names = [name for name in bodies.Sampling.__struct_fields__ if name != "model"]
        values = {name: getattr(body, name) for name in names} | own
        values["structured_outputs"] = _structure(body)
        given = {name: value for name, value in values.items() if value is not None}
        defaults: dict[str, Any] = {"max_tokens": default_max_tokens}
        return SamplingParams(**defaults | self._model.recommended_sampling | given)

    def _check_count(self, prompts: int, n: int) -> None:
        if n > self._options.max_n:
            raise ApiError(400, f"n is {n}, but the limit is {self._options.max_n} (--max-n)", "n")
        if prompts * n > (limit := self._options.max_queue_len):
            raise ApiError(
                400,
                f"the request has {prompts * n} completions, but the queue holds {limit} "
                "(--max-queue-len); send fewer at a time",
            )

    def _render(self, body: bodies.ChatBody | bodies.TokenizeBody) -> str:
        options = ChatOptions(
            template=self._options.chat_template,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            tools=body.tools or None,
            variables=body.chat_template_kwargs,
        )
        template = self._model.require_tokenizer("chat").chat_template
        return template.render(body.messages or (), options)

    def _encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        tokenizer = self._model.require_tokenizer("a text prompt")
        return tokenizer.encode(texts, add_special_tokens=add_special_tokens)

    def _requests(
        self, prompts: list[Prompt], params: SamplingParams, grammar: Grammar | None
    ) -> list[Request]:
        each = [params] * len(prompts)
        return make_batch(self._maker, prompts, each, streamed=True, grammar=grammar)


def _check_think_tokens(model: Model) -> None:
    markers = model.require_tokenizer("--reasoning-parser").markers
    if THINK_OPENER not in markers or THINK_CLOSER not in markers:
        raise ValueError(
            f"--reasoning-parser needs {THINK_OPENER} and {THINK_CLOSER} to be tokens, and this "
            "tokenizer lacks them; leave it out"
        )


def _structure(body: bodies.Generation) -> StructuredOutputsParams | None:
    given = {k: v for k, v in (body.structured_outputs or {}).items() if v is not None}
    if unknown := given.keys() - {each.name for each in fields(StructuredOutputsParams)}:
        message = f"structured_outputs.{min(unknown)[:100]} is not supported; leave it out"
        raise ApiError(400, message, "structured_outputs")
    form = body.response_format
    if form is None or form.type == "text":
        return StructuredOutputsParams(**given) if given else None
    if given:
        raise ApiError(400, "give either response_format or structured_outputs", "response_format")
    if form.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if form.json_schema is None:
        raise ApiError(400, "response_format lacks its json_schema", "response_format")
    return StructuredOutputsParams(json=form.json_schema.schema)


def _listed_prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    ids = sum(isinstance(each, int) for each in prompt)
    if 0 < ids < len(prompt):
        raise ApiError(400, "prompt must be a string, token ids, or a list of either", "prompt")
    return [prompt] if ids == len(prompt) else prompt
