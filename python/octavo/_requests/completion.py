"""One completion, built up from the engine's events."""

from collections.abc import Sequence

from octavo._core import engine as native
from octavo._outputs import CompletionOutput, Logprob
from octavo._sampling import SamplingParams
from octavo._text.markup import PLAIN, Markup
from octavo._text.stream import TextStream
from octavo._text.tokenizer import Pieces, Tokenizer


class Completion:
    """Text is decoded token by token only for a stream or stop strings; else once, at the end."""

    def __init__(
        self,
        index: int,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        *,
        streamed: bool,
        markup: Markup = PLAIN,
    ) -> None:
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.num_cached_tokens = 0

        self._index = index
        self._params = params
        # They stay in the engine's form, which is small and takes no time to keep.
        self._scores: list[native.Logprobs] = []
        self._scored_prompt: native.Event | None = None
        self._names: Pieces | None = None
        self._pieces: Pieces | None = None
        self._stream: TextStream | None = None
        self._deltas: list[str] = []
        self._deltas_taken = 0
        self._tokens_taken = 0
        self._logprob_taken = 0.0
        if tokenizer is not None:
            self._names = tokenizer.pieces(skip_special_tokens=False)
            self._pieces = tokenizer.pieces(skip_special_tokens=params.skip_special_tokens)
            if streamed or params.stop:
                include_stop = params.include_stop_str_in_output
                self._stream = TextStream(
                    self._pieces, params.stop or (), include_stop=include_stop, markup=markup
                )

    @property
    def num_reasoning_tokens(self) -> int:
        """Those between a thought's markers, so far."""
        return 0 if self._stream is None else self._stream.num_reasoning_tokens

    def advance(self, event: native.Event) -> None:
        """A stop string sets `finish_reason` before the engine does: the caller then aborts."""
        token, reason = event.token, event.finish_reason
        if token is None:
            self._finish(reason, event.message or None)
            return
        if not self.token_ids:
            self._begin(event)
        self.token_ids.append(token)
        if (scores := event.logprobs) is not None:
            self._scores.append(scores)

        if self._stream is not None and not self._hides_last_token(reason):
            may_stop = len(self.token_ids) > self._params.min_tokens
            self._deltas.append(self._stream.push(token, may_stop=may_stop))
            if self._stream.stop is not None:
                self._finish("stop", self._stream.stop)
                return
        if reason is not None:
            is_users_stop = reason == "stop" and token in (self._params.stop_token_ids or ())
            self._finish(reason, token if is_users_stop else None)

    def abort(self) -> None:
        self._finish("abort", None)

    def take_delta(self) -> str:
        """The text since the last call, if streamed. The deltas join to the output's text."""
        delta = "".join(self._deltas[self._deltas_taken :])
        self._deltas_taken = len(self._deltas)
        return delta

    def take_scores(self) -> list[native.Logprobs]:
        """The log-probabilities since the last call. `output` then lacks them."""
        scores, self._scores = self._scores, []
        return scores

    def prompt_scores(self) -> Sequence[native.Logprobs]:
        """From the prompt's second token on. Slow for a long one; any thread may call it."""
        return () if self._scored_prompt is None else self._scored_prompt.prompt_logprobs

    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        if self._scored_prompt is None:
            return None
        return [None, *(by_token(scores, self._names) for scores in self.prompt_scores())]

    def output(self) -> CompletionOutput:
        return self._output(self._text(), self.token_ids, self._scores, 0.0)

    def take_output(self) -> CompletionOutput:
        """What is new since the last call, if streamed, but `cumulative_logprob` covers all."""
        tokens, self._tokens_taken = self.token_ids[self._tokens_taken :], len(self.token_ids)
        output = self._output(self.take_delta(), tokens, self.take_scores(), self._logprob_taken)
        self._logprob_taken = output.cumulative_logprob or 0.0
        return output

    def _output(
        self, text: str, tokens: list[int], scores: Sequence[native.Logprobs], earlier: float
    ) -> CompletionOutput:
        total, logprobs = None, None
        if self._params.logprobs is not None:
            total = sum((each.logprob for each in scores), earlier)
            logprobs = [by_token(each, self._names) for each in scores]
        return CompletionOutput(
            index=self._index,
            text=text,
            token_ids=tokens,
            cumulative_logprob=total,
            logprobs=logprobs,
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


def by_token(scores: native.Logprobs, names: Pieces | None) -> dict[int, Logprob]:
    """The position's own token comes first, then the alternatives, likeliest first."""

    def entry(token: int, logprob: float, rank: int) -> Logprob:
        name = None if names is None else names[token].decode(errors="replace")
        return Logprob(logprob, rank, name)

    entries = {scores.token: entry(scores.token, scores.logprob, scores.rank)}
    for rank, (token, logprob) in enumerate(scores.top, start=1):
        if token not in entries:
            entries[token] = entry(token, logprob, rank)
    return entries
