"""An order's choices, and what each has gained since it was last sent."""

from dataclasses import dataclass
from typing import NamedTuple

from octavo._core.engine import Logprobs
from octavo._requests.completion import Completion
from octavo._requests.request import Request
from octavo._server.protocol.order import Order


class Usage(NamedTuple):
    """In tokens."""

    prompt: int
    cached: int
    """Of the prompt."""
    completion: int
    reasoning: int
    """Of the completion."""


class Delta(NamedTuple):
    """A copy, so another thread may read it while the completion goes on."""

    choice: "Choice"
    is_first: bool
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass(slots=True)
class Choice:
    index: int
    request: Request
    completion: Completion
    leader: Completion
    """The prompt's first completion, which alone scores the prompt."""
    tokens_taken: int = 0


class Choices:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._all: list[Choice] = []
        for request in order.requests:
            completions = list(request.completions.values())
            for completion in completions:
                self._all.append(Choice(len(self._all), request, completion, completions[0]))
        self._prompt_tokens = sum(len(request.prompt.token_ids) for request in order.requests)
        self._completion_tokens = 0

    def take_deltas(self) -> list[Delta]:
        """At most one for each choice, however many tokens have come since the last call."""
        waits_for_scores = self._order.params.prompt_logprobs is not None
        return [
            self._take(choice)
            for choice in self._all
            if len(choice.completion.token_ids) > choice.tokens_taken
            and (choice.leader.token_ids or not waits_for_scores)
        ]

    def usage(self) -> Usage:
        """Counts the tokens that have been taken."""
        leaders = self._all[:: self._order.params.n]
        cached = sum(choice.completion.num_cached_tokens for choice in leaders)
        reasoning = sum(choice.completion.num_reasoning_tokens for choice in self._all)
        return Usage(self._prompt_tokens, cached, self._completion_tokens, reasoning)

    def _take(self, choice: Choice) -> Delta:
        completion, start = choice.completion, choice.tokens_taken
        choice.tokens_taken = len(completion.token_ids)
        scores = None if self._order.params.logprobs is None else completion.take_scores()
        if self._order.delivery.prompt_only:
            return Delta(choice, True, "", [], None if scores is None else [], "length", None)
        self._completion_tokens += choice.tokens_taken - start
        return Delta(
            choice,
            start == 0,
            completion.take_delta(),
            completion.token_ids[start:],
            scores,
            completion.finish_reason,
            completion.stop_reason,
        )
