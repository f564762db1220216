"""One completion, built up from the engine's events."""

from octavo._core import engine as native
from octavo._outputs import CompletionOutput, Logprob
from octavo._sampling import SamplingParams
from octavo._text.stream import TextStream
from octavo._text.tokenizer import Pieces, Tokenizer


class Completion:
    """Text is decoded token by token only for a stream or stop strings; else once, at the end."""

    def __init__(
        self, index: int, params: SamplingParams, tokenizer: Tokenizer | None, *, streamed: bool
    ) -> None:
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.num_cached_tokens = 0

        self._index = index
        self._params = params
        self.logprobs: list[dict[int, Logprob]] | None = None if params.logprobs is None else []
        self._scored_prompt: native.Event | None = None
        self._names: Pieces | None = None
        self._pieces: Pieces | None = None
        self._stream: TextStream | None = None
        self._deltas: list[str] = []
        self._deltas_taken = 0
        if tokenizer is not None:
            self._names = tokenizer.pieces(skip_special_tokens=False)
            self._pieces = tokenizer.pieces(skip_special_tokens=params.skip_special_tokens)
            if streamed or params.stop:
                include_stop = params.include_stop_str_in_output
                self._stream = TextStream(
                    self._pieces, params.stop or (), include_stop=include_stop
                )

    def advance(self, event: native.Event) -> None:
        """A stop string sets `finish_reason` before the engine does: the caller then aborts."""
        token, reason = event.token, event.finish_reason
        if token is None:
            self._finish(reason, event.message or None)
            return
        if not self.token_ids:
            self._begin(event)
        self.token_ids.append(token)
        if self.logprobs is not None and (scores := event.logprobs) is not None:
            self.logprobs.append(self._by_token(scores))

        if self._stream is not None and not self._hides_last_token(reason):
            may_stop = len(self.token_ids) > self._params.min_tokens
            self._deltas.append(self._stream.push(token, may_stop=may_stop))
            if self._stream.stop is not None:
                self._finish("stop", self._stream.stop)
                return
        if reason is not None:
            is_users_stop = reason == "stop" and token in (self._params.stop_token_ids or ())
            self._finish(reason, token if is_users_stop else None)

    def take_delta(self) -> str:
        """The text since the last call, if streamed. The deltas join to the output's text."""
        delta = "".join(self._deltas[self._deltas_taken :])
        self._deltas_taken = len(self._deltas)
        return delta

    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        """Slow for a long prompt, so `advance` leaves it for a thread that can wait."""
        if self._scored_prompt is None:
            return None
        return [None, *map(self._by_token, self._scored_prompt.prompt_logprobs)]

    def output(self) -> CompletionOutput:
        total = None
        if self.logprobs is not None:
            positions = zip(self.token_ids, self.logprobs, strict=True)
            total = sum((scores[token].logprob for token, scores in positions), 0.0)
        return CompletionOutput(
            index=self._index,
            text=self._text(),
            token_ids=self.token_ids,
            cumulative_logprob=total,
            logprobs=self.logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
        )

    def _begin(self, event: native.Event) -> None:
        self.num_cached_tokens = event.num_cached_tokens
        if self._index == 0 and self._params.prompt_logprobs is not None:
            self._scored_prompt = event

    def _finish(self, reason: str | None, detail: int | str | None) -> None:
        self.finish_reason, self.stop_reason = reason, detail
        if self._stream is not None:
            self._deltas.append(self._stream.flush())

    def _hides_last_token(self, reason: str | None) -> bool:
        return reason == "stop" and not self._params.include_stop_str_in_output

    def _text(self) -> str:
        if self._stream is not None or self._pieces is None:
            return "".join(self._deltas)
        hidden = self._hides_last_token(self.finish_reason)
        return self._pieces.text(self.token_ids[:-1] if hidden else self.token_ids)

    def _by_token(self, scores: native.Logprobs) -> dict[int, Logprob]:
        """The position's own token comes first, then the alternatives, likeliest first."""
        by_token = {scores.token: self._logprob(scores.token, scores.logprob, scores.rank)}
        for rank, (token, logprob) in enumerate(scores.top, start=1):
            if token not in by_token:
                by_token[token] = self._logprob(token, logprob, rank)
        return by_token

    def _logprob(self, token: int, logprob: float, rank: int) -> Logprob:
        name = None if self._names is None else self._names[token].decode(errors="replace")
        return Logprob(logprob, rank, name)
