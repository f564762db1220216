"""OpenAI's /v1/completions, with vLLM's additions."""

from dataclasses import replace
from functools import partial
from typing import Any

from octavo._server.dialects.choosing import Alternatives, ChoicesAnswer, ChoosingBody, Extras
from octavo._server.dialects.dialect import Dialect, Parsed
from octavo._server.protocol import logprobs
from octavo._server.protocol.choices import Choice, Delta
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Json
from octavo._server.protocol.order import Order
from octavo._text.tokenizer import Pieces


class CompletionBody(ChoosingBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


class Completions(Dialect[CompletionBody]):
    PATH = "/v1/completions"
    BODY = CompletionBody

    def parse(self, body: CompletionBody, recalled: bytes) -> Parsed:
        prompt_only = body.echo and body.max_tokens == 0
        own = {"max_tokens": 1 if prompt_only else body.max_tokens, "logprobs": body.logprobs}
        if body.echo:
            self._model.require_tokenizer("echo")
            if body.prompt_logprobs is None:
                own["prompt_logprobs"] = body.logprobs
        generation = body.choices_of(_listed_prompts(body.prompt), own)
        repeats = body.echo or body.return_token_ids
        generation = replace(
            generation,
            add_special_tokens=body.add_special_tokens,
            default_max_tokens=16,
            delivery=replace(generation.delivery, repeats_prompt=repeats, prompt_only=prompt_only),
        )
        extras = body.extras(self._options, self._model.tokenizer)
        return Parsed(generation, partial(_CompletionAnswer, extras, echo=body.echo))


class _CompletionAnswer(ChoicesAnswer):
    _ID_PREFIX = "cmpl"
    _OBJECT = _STREAMED_OBJECT = "text_completion"

    def __init__(self, extras: Extras, order: Order, request_id: str, *, echo: bool) -> None:
        super().__init__(extras, order, request_id)
        self._echoes_prompt = echo
        self._offsets: dict[int, logprobs.Offsets] = {}
        self._echoes: dict[str, tuple[str, logprobs.Columns]] = {}
        tokenizer, skip = extras.tokenizer, order.params.skip_special_tokens
        if tokenizer is None:
            self._shown = Pieces(lambda _: b"")
        else:
            self._shown = tokenizer.pieces(skip_special_tokens=skip)

    def _content(self, delta: Delta) -> Json:
        choice, echoed, prompt_columns = delta.choice, "", None
        if self._echoes_prompt and delta.is_first:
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
        prompt, params = choice.request.prompt, self._order.params
        tokenizer = self._extras.tokenizer
        assert tokenizer is not None
        if prompt.text is None:
            skip = params.skip_special_tokens
            shares = tokenizer.decode_each(prompt.token_ids, skip_special_tokens=skip)
            text = b"".join(shares).decode(errors="replace")
        else:
            shares, text = tokenizer.align(prompt.token_ids, prompt.text), prompt.text
        if params.logprobs is None:
            return text, logprobs.Columns()
        scores = self._while_wanted([None, *choice.leader.prompt_scores()])
        offsets = map(logprobs.Offsets().next, shares)
        return text, logprobs.completion_logprobs(self._names, prompt.token_ids, scores, offsets)


def _listed_prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    ids = sum(isinstance(each, int) for each in prompt)
    if 0 < ids < len(prompt):
        raise ApiError(400, "prompt must be a string, token ids, or a list of either", "prompt")
    return [prompt] if ids == len(prompt) else prompt
