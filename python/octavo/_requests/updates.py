"""A running request's outputs, one after another."""

from dataclasses import replace

from octavo._outputs import CompletionOutput, RequestOutput
from octavo._requests.request import Request
from octavo._sampling import RequestOutputKind


class Updates:
    """No output shares a list that changes later."""

    def __init__(self, request: Request, id_: str, kind: RequestOutputKind) -> None:
        self._request = request
        self._id = id_
        self._kind = kind
        self._completions = list(request.completions.values())
        self._so_far = [completion.take_output() for completion in self._completions]
        self._last: RequestOutput | None = None

    def take(self) -> RequestOutput | None:
        """None if there is nothing to tell."""
        finished = all(completion.finish_reason for completion in self._completions)
        if self._kind is RequestOutputKind.FINAL_ONLY:
            return replace(self._request.output(), request_id=self._id) if finished else None
        news = [
            each.take_output()
            for each, old in zip(self._completions, self._so_far, strict=True)
            if old.finish_reason is None
        ]
        news = [new for new in news if new.token_ids or new.finish_reason]
        if not news:
            return None
        is_delta = self._kind is RequestOutputKind.DELTA
        for new in news:
            self._so_far[new.index] = new if is_delta else _joined(self._so_far[new.index], new)
        return self._output(news if is_delta else list(self._so_far), finished)

    def _output(self, outputs: list[CompletionOutput], finished: bool) -> RequestOutput:
        """With deltas, the prompt's log-probabilities come once."""
        first, prompt = self._completions[0], self._request.prompt
        known = None if self._last is None else self._last.prompt_logprobs
        self._last = RequestOutput(
            request_id=self._id,
            prompt=prompt.text,
            prompt_token_ids=prompt.token_ids,
            prompt_logprobs=known or first.prompt_logprobs(),
            outputs=outputs,
            finished=finished,
            num_cached_tokens=first.num_cached_tokens,
        )
        is_repeat = known and self._kind is RequestOutputKind.DELTA
        return replace(self._last, prompt_logprobs=None) if is_repeat else self._last


def _joined(old: CompletionOutput, new: CompletionOutput) -> CompletionOutput:
    return replace(
        new,
        text=old.text + new.text,
        token_ids=old.token_ids + new.token_ids,
        logprobs=None if new.logprobs is None else [*(old.logprobs or ()), *new.logprobs],
    )
